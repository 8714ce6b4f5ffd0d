"""Python runs this at start-up under `foreread run`. It waits for PyTorch, and otherwise leaves no trace.

Any Python that the job starts reads it, so it keeps to syntax that all of them know.
"""

import os
import sys

HOME = os.path.dirname(os.path.abspath(__file__))
PACKAGE = "_foreread_scout"


def attach(dataloader):
    # type: (object) -> None
    import importlib.util

    if PACKAGE not in sys.modules:
        spec = importlib.util.spec_from_file_location(PACKAGE, os.path.join(HOME, PACKAGE, "__init__.py"))
        assert spec
        sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
        importlib.import_module(PACKAGE + ".loaders").attach(dataloader)


class AfterImport:
    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "torch.utils.data.dataloader":
            return None
        import importlib.util

        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        loader = spec and spec.loader
        if not loader:
            return spec

        def exec_module(module):  # type: ignore[no-untyped-def]
            del loader.exec_module
            loader.exec_module(module)
            try:
                attach(module)
            except Exception:
                pass  # The job goes on without a scout.

        loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def start():
    # type: () -> None
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HOME]
    if sys.version_info < (3,):  # noqa: UP036
        return
    if sys.version_info >= (3, 9):  # noqa: UP036
        sys.meta_path.insert(0, AfterImport())
    # The job's own takes this one's place. If it has none, `site` expects the ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    start()
