"""The entry point of `santi`. Agents run it constantly, and most of its time is start-up."""

import atexit
import gc
import sys

_GC_THRESHOLD = 50_000  # Above the allocations of a short command.
# Other libraries may depend on the side effects of their imports.
_LAZY_IMPORTERS = sys.stdlib_module_names | {"click", "santi_cli", "santi_contract"}


def run_main() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # The collections at exit then have nothing to traverse.
    sys.set_lazy_imports_filter(lambda importer, *_: importer.partition(".")[0] in _LAZY_IMPORTERS)
    sys.set_lazy_imports("all")
    from santi_cli.main import main

    main()
