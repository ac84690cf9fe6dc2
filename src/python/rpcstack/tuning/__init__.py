"""A faster builder, runner and search for TVM's MetaSchedule. See rpcstack-tuning(7)."""

try:
    from ._builder import Builder
    from ._default import as_default, detect_target, install_wrappers
    from ._model import tune_model
    from ._plot import plot
    from ._runner import Runner
    from ._search import Search
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}; pip install 'rpcstack[tuning]' brings all that rpcstack.tuning needs",
        name=error.name,
    ) from error

install_wrappers()

__all__ = ["Builder", "Runner", "Search", "as_default", "detect_target", "plot", "tune_model"]
