"""Model cascades: a small model answers first, and only the hard inputs reach a large one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from smallfirst.api.answer import answer
    from smallfirst.api.demo import demo
    from smallfirst.api.fit_check_compare import check, compare, fit
    from smallfirst.api.home import Home
    from smallfirst.api.import_export import export, import_
    from smallfirst.api.plan import plan
    from smallfirst.api.proxy import Proxy
    from smallfirst.api.record import record
    from smallfirst.api.run import run
    from smallfirst.api.serve import serve
    from smallfirst.api.show import show
    from smallfirst.cascade.cascade import Cascade
    from smallfirst.cascade.result import Answer
    from smallfirst.core.errors import SmallfirstError
    from smallfirst.core.output import Output
    from smallfirst.core.request import Request
    from smallfirst.models.conformance import check_engine
    from smallfirst.models.engine import AsyncEngine, Engine
    from smallfirst.models.engine_registry import register_engine
    from smallfirst.recording.reader import Recording

# Loaded on first use, so that importing smallfirst does no work.
_MODULES = {
    "Answer": "cascade.result",
    "AsyncEngine": "models.engine",
    "Cascade": "cascade.cascade",
    "Engine": "models.engine",
    "Home": "api.home",
    "Output": "core.output",
    "Proxy": "api.proxy",
    "Recording": "recording.reader",
    "Request": "core.request",
    "SmallfirstError": "core.errors",
    "answer": "api.answer",
    "check": "api.fit_check_compare",
    "check_engine": "models.conformance",
    "compare": "api.fit_check_compare",
    "demo": "api.demo",
    "export": "api.import_export",
    "fit": "api.fit_check_compare",
    "import_": "api.import_export",
    "plan": "api.plan",
    "record": "api.record",
    "register_engine": "models.engine_registry",
    "run": "api.run",
    "serve": "api.serve",
    "show": "api.show",
}

__all__ = [
    "Answer",
    "AsyncEngine",
    "Cascade",
    "Engine",
    "Home",
    "Output",
    "Proxy",
    "Recording",
    "Request",
    "SmallfirstError",
    "answer",
    "check",
    "check_engine",
    "compare",
    "demo",
    "export",
    "fit",
    "import_",
    "plan",
    "record",
    "register_engine",
    "run",
    "serve",
    "show",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'smallfirst' has no attribute {name!r}")
    return getattr(import_module(f"smallfirst.{_MODULES[name]}"), name)
