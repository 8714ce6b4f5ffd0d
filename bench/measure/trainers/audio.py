"""As in NeMo: a manifest of absolute paths beside the code, a filter on duration, and libsndfile."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import soundfile
import torch

STEP_SECONDS = 0.04

root, work = map(Path, sys.argv[1:])
durations = json.loads((root / "durations.json").read_text())
rows = ({"audio_filepath": f"{root}/{name}", "duration": seconds} for name, seconds in durations.items())
(work / "manifest.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


class Utterances:
    def __init__(self, manifest: Path) -> None:
        rows = map(json.loads, manifest.read_text().splitlines())
        self.rows = [row for row in rows if 1.2 <= row["duration"] <= 4.6]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return torch.from_numpy(soundfile.read(self.rows[index]["audio_filepath"], dtype="float32")[0])


dataset, pad = Utterances(work / "manifest.jsonl"), torch.nn.utils.rnn.pad_sequence
loader = torch.utils.data.DataLoader(dataset, 16, shuffle=True, num_workers=2, collate_fn=pad)
print("epoch 1")
for _ in loader:
    time.sleep(STEP_SECONDS)
print("done")
