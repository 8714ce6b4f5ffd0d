"""The checkout of DLIO in $DLIO, on MLPerf Storage's RetinaNet for a B200, with fewer files and workers."""

import json
import logging
import os
import sys
from pathlib import Path


def spare_page_cache(event: str, arguments: tuple[object, ...]) -> None:
    """Before each epoch DLIO would empty the whole machine's. It goes on if it may not."""
    if event in ("subprocess.Popen", "os.system", "open") and "drop_caches" in repr(arguments):
        raise PermissionError("the page cache is not this benchmark's to drop")


class Marks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if "Starting epoch" in record.getMessage():
            print("epoch 1")
        elif "Ending epoch" in record.getMessage():
            print("done")


def main() -> None:
    root, work = map(Path, sys.argv[1:])
    sys.addaudithook(spare_page_cache)
    sys.path.insert(0, os.environ["DLIO"])
    from dlio_benchmark import main as dlio

    workload = f"""model.name=retinanet workflow.evaluation=False output.folder={work}
        dataset.data_folder={root} dataset.format=jpeg dataset.record_length_bytes=322957
        dataset.num_files_train={len(os.listdir(root / "train"))} dataset.num_files_eval=0
        dataset.num_subfolders_train=0 dataset.num_subfolders_eval=0
        reader.batch_size=24 reader.read_threads=2 reader.file_shuffle=seed reader.sample_shuffle=seed
        train.epochs=1 train.computation_time=0.04755"""
    sys.argv[1:] = [f"++workload.{setting}" for setting in workload.split()]
    # Hydra would turn off a logger that is older than its own set-up.
    sys.argv += ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    logging.getLogger("DLIO").addHandler(Marks())
    dlio.main()
    summary = json.loads((work / "summary.json").read_text())
    print("utilisation", summary["metric"]["train_au_mean_percentage"] / 100)


# Its workers are spawned.
if __name__ == "__main__":
    main()
