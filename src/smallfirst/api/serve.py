"""`serve`."""

from collections.abc import Collection, Sequence
from pathlib import Path

from smallfirst.cascade.cascade import Cascade
from smallfirst.cascade.fitted import Fitted
from smallfirst.cascade.stage import Stage
from smallfirst.core.errors import SmallfirstError, require_positive
from smallfirst.core.files import StrPath
from smallfirst.core.imports import require_extra
from smallfirst.core.progress import log
from smallfirst.core.signature import Decoding
from smallfirst.data.audio import MAX_NEW_TOKENS
from smallfirst.engines import naming, registry
from smallfirst.engines.base import Hardware
from smallfirst.engines.list_prices import list_prices
from smallfirst.engines.person import is_person
from smallfirst.engines.spec import Config, read_config


def serve(
    cascade: Cascade | StrPath | None = None,
    *,
    models: Sequence[str] | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    audit: float | None = None,
    record_to: StrPath | None = None,
    metric: str | None = None,
    timeout: float = 30,
    max_requests: int = 512,
    max_new_tokens: int | None = None,
    config: StrPath | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    rules: Collection[str] = (),
    allow: naming.Models = (),
) -> None:
    """Answer OpenAI's API until the process is told to stop.

    With a `cascade`, every model runs on a random share `audit` of the requests. With `models`, the last answers, and
    the others run beside it for `record_to`.
    """
    require_extra("serve", "The gateway")
    from smallfirst.gateway import server

    require_positive(max_requests=max_requests, max_new_tokens=max_new_tokens, batch_size=batch_size)
    if (cascade is None) == (not models):
        raise SmallfirstError("Give either a cascade, or models to collect traffic from: -m SMALL -m LARGE.")
    if audit is not None and not 0 <= audit <= 1:
        raise SmallfirstError(f"--audit is {audit:g}. Give a share between 0 and 1, such as 0.02.")
    if not timeout > 0:
        raise SmallfirstError(f"--timeout is {timeout:g}. Give a number of seconds above 0.")
    if cascade is not None and max_new_tokens:
        raise SmallfirstError("A cascade keeps the limit on tokens that it was fitted with. Drop --max-new-tokens.")
    server.check_host(host)
    naming.allow(allow)
    if audit is None:
        audit = 0 if not record_to else 1 if models else 0.02
    if record_to and not audit:
        raise SmallfirstError("Only audits are recorded, and --audit is 0. Raise it, or drop --record-to.")
    if models and not record_to:
        log.warning("Without --record-to, only the last model runs.")
        audit = 0
    named, hardware = read_config(config), Hardware(device, batch_size)
    served: Fitted | list[Stage]
    if cascade is None:
        names = naming.model_names(models or ())
        served = [_stage(name, name == names[-1], max_new_tokens, named, hardware) for name in names]
    else:
        loaded = cascade if isinstance(cascade, Cascade) else Cascade.load(cascade, rules=rules)
        served = loaded.fitted
        named = named or loaded.loader.config
        hardware = hardware if device or batch_size else loaded.loader.hardware
    if any(is_person(stage.signature) for stage in (served.stages if isinstance(served, Fitted) else served)):
        raise SmallfirstError("No request can wait for a person. Use `run`, which leaves such rows to be answered.")
    folder = Path(record_to) if record_to else None
    server.serve(served, server.Settings(host, port, audit, folder, metric, timeout, max_requests, named, hardware))


def _stage(name: str, last: bool, max_new_tokens: int | None, config: Config, hardware: Hardware) -> Stage:
    """A server gets each request as it came, but a smaller model is greedy unless the client says otherwise."""
    spec = registry.find_spec(name, config)
    decoding = Decoding(max_new_tokens=max_new_tokens or MAX_NEW_TOKENS)
    if spec.engine == registry.REMOTE:
        decoding = Decoding(max_new_tokens=0 if last else max_new_tokens or 0, temperature=None if last else 0)
        spec = spec.model_copy(update={"completions": spec.completions is not False})
    signature = registry.sign(spec, decoding, hardware)
    return Stage(name, signature, spec.prices or list_prices(signature))
