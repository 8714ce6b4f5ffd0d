"""What `yolo train` runs, on the CPU, with an absolute `path:` in its `data.yaml`."""

import json
import os
import sys
from pathlib import Path

import matplotlib
from ultralytics import YOLO
from ultralytics.utils import SETTINGS, USER_CONFIG_DIR

root, work = map(Path, sys.argv[1:])
SETTINGS.update({name: False for name, value in SETTINGS.items() if value is True})
# It would download this font, even when it is offline.
font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
(USER_CONFIG_DIR / "Arial.ttf").write_bytes(font.read_bytes())
(root / "labels/train.cache").unlink(missing_ok=True)
few = sorted(os.listdir(root / "images/train"))[:16]
(work / "val.txt").write_text("".join(f"{root}/images/train/{name}\n" for name in few))
description = {"path": str(root), "train": "images/train", "val": str(work / "val.txt"), "names": ["thing"]}
(work / "data.yaml").write_text(json.dumps(description))

model = YOLO("yolov8n.yaml")
model.add_callback("on_train_epoch_start", lambda _: print("\nepoch 1"))
model.add_callback("on_train_epoch_end", lambda _: print("\ndone"))
quiet = {"pretrained": False, "amp": False, "plots": False, "project": work}
model.train(data=work / "data.yaml", epochs=1, imgsz=64, batch=16, device="cpu", close_mosaic=0, **quiet)
