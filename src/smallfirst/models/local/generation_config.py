"""What a local model's files ask for, pinned in its signature."""

from functools import cache, lru_cache
from typing import Any

import transformers
from jinja2 import TemplateError
from pydantic import JsonValue

from smallfirst.core.errors import SmallfirstError
from smallfirst.core.model_signature import Decoding, Generation, Signature
from smallfirst.core.progress import log
from smallfirst.data.audio import MAX_NEW_TOKENS
from smallfirst.models.checkpoints import Checkpoint, loading
from smallfirst.models.local.whisper_features import is_whisper
from smallfirst.models.model_config import ModelSpec

TEMPLATE_FIELDS = "chat_template_kwargs"  # vLLM's and llama.cpp's name for them
THINKING = "enable_thinking"


def local_signature(
    checkpoint: Checkpoint, spec: ModelSpec, engine: str, precision: str, decoding: Decoding
) -> Signature:
    generation = None
    if is_whisper(checkpoint):
        if decoding.choices or decoding.max_new_tokens > MAX_NEW_TOKENS:
            raise SmallfirstError(f"Whisper takes no --choices, and --max-new-tokens of {MAX_NEW_TOKENS} at most.")
    elif decoding.timestamps:
        raise SmallfirstError(f"--timestamps is for speech, and {checkpoint.model} reads text. Drop it.")
    else:
        generation = _generation(checkpoint, decoding.language)
    extra = {name: value for name, value in spec.extra.items() if name in (TEMPLATE_FIELDS, THINKING)}
    if generation is not None and THINKING not in template_fields(extra):
        _hint_at_thinking(checkpoint)
    return Signature(
        model=checkpoint.model,
        revision=checkpoint.revision,
        engine=engine,
        precision=precision,
        decoding=decoding,
        system=spec.system,
        extra=extra,
        generation=None if generation == Generation() else generation,
    )


def template_fields(fields: Any) -> dict[str, JsonValue]:
    """What a model's `extra`, or a request's settings, pass to the chat template."""
    nested = fields.get(TEMPLATE_FIELDS)
    return (nested if isinstance(nested, dict) else {}) | ({THINKING: fields[THINKING]} if THINKING in fields else {})


@lru_cache(maxsize=4)
def text_files(checkpoint: Checkpoint) -> tuple[Any, Any, Any]:
    """The tokenizer, the model's config and its generation config. They are shared, and must not be changed."""
    with loading(checkpoint):
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder)
        # Older checkpoints keep these settings among the model's.
        has_own = (checkpoint.folder / "generation_config.json").exists()
        file = "generation_config.json" if has_own else "config.json"
        generation = transformers.GenerationConfig.from_pretrained(checkpoint.folder, config_file_name=file)
        return transformers.AutoTokenizer.from_pretrained(checkpoint.folder), config, generation


def _generation(checkpoint: Checkpoint, language: str | None) -> Generation:
    tokenizer, config, own = text_files(checkpoint)
    if not config.is_encoder_decoder:
        _language_token(checkpoint, {}, language)
        return Generation(turn_end=_turn_end(tokenizer))
    first = _language_token(checkpoint, language_tokens(tokenizer), language, own.forced_bos_token_id)
    banned = [ids[0] for ids in own.bad_words_ids or () if len(ids) == 1 and ids[0] != tokenizer.eos_token_id]
    # `min_length` counts the token that the decoder starts from.
    least = own.min_new_tokens or (own.min_length or 0) - 1
    return Generation(
        first_token=first,
        no_repeat_ngram=own.no_repeat_ngram_size or 0,
        min_new_tokens=max(least - (first is not None), 0),
        forced_end=own.forced_eos_token_id is not None,
        suppressed=(*banned, *(own.suppress_tokens or ())),
        stops_loops=True,
    )


def language_tokens(tokenizer: Any) -> dict[str, int]:
    """Of a model that translates among many, such as NLLB, M2M100 or mBART-50."""
    if not hasattr(tokenizer, "set_tgt_lang_special_tokens"):
        return {}
    if named := getattr(tokenizer, "lang_code_to_id", None):
        return dict(named)
    return {code: token for code, token in tokenizer.get_added_vocab().items() if code[3:4] == "_"}


def language_named(checkpoint: Checkpoint, tokens: dict[str, int], language: str) -> str:
    known = {code.casefold(): code for code in tokens}
    if language.casefold() not in known:
        close = [code for code in tokens if code.casefold().startswith(language[:2].casefold())] or list(tokens)
        raise SmallfirstError(f"{checkpoint.model} has no language {language!r}. It has {', '.join(close[:8])}, ...")
    return known[language.casefold()]


def _language_token(
    checkpoint: Checkpoint, tokens: dict[str, int], language: str | None, forced: int | None = None
) -> int | None:
    if language and not tokens:
        raise SmallfirstError(f"--language is for speech and translation, and {checkpoint.model} names none. Drop it.")
    if language:
        *_, target = (language_named(checkpoint, tokens, name) for name in language.split(":"))
        return tokens[target]
    if tokens and forced is None:
        log.warning(f"{checkpoint.model} is not told what to translate into. Say so with --language SOURCE:TARGET.")
    return forced


def _turn_end(tokenizer: Any) -> int | None:
    """The special token that the chat template puts right after an answer."""
    chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
    try:
        written = str(tokenizer.apply_chat_template(chat, tokenize=False)) if tokenizer.chat_template else ""
    except TemplateError:
        return None
    _, answered, rest = written.rpartition("Answer")
    ids = tokenizer(rest.lstrip(), add_special_tokens=False)["input_ids"][:1] if answered else []
    return next(
        (token for token in ids if token in tokenizer.added_tokens_decoder.keys() - {tokenizer.eos_token_id}), None
    )


@cache
def _hint_at_thinking(checkpoint: Checkpoint) -> None:
    if THINKING in str(text_files(checkpoint)[0].chat_template):
        log.info(
            f"{checkpoint.model} may think before it answers, within --max-new-tokens. To stop that, give it "
            f"extra = {{ {THINKING} = false }} in models.toml."
        )
