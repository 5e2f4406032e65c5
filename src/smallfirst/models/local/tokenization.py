"""Between text and token ids, in the same way for both local engines."""

import copy
import inspect
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from jinja2 import TemplateError

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.core.messages import Message
from smallfirst.core.model_signature import Generation, Signature
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.models.checkpoints import Checkpoint
from smallfirst.models.engine import Watch
from smallfirst.models.local.generation_config import language_named, language_tokens, template_fields, text_files
from smallfirst.models.local.repetition import LEAST_TOKENS, ends_in_a_loop

# T5's relative positions set no limit, but attention's memory grows with the square of the length.
MAX_RELATIVE_POSITIONS = 4096
MAX_CHARACTERS_PER_TOKEN = 100

Ends = Callable[[int, int, float], bool]  # whether a batch's row ends at this token and log-prob


class Vocabulary:
    """A model's tokenizer, chat template, end tokens and length limit."""

    def __init__(self, checkpoint: Checkpoint, signature: Signature, most_positions: int | None = None) -> None:
        self.signature = signature
        self.generation = signature.generation or Generation()
        shared, config, own = text_files(checkpoint)
        self.tokenizer = copy.deepcopy(shared)
        source, colon, _ = (signature.decoding.language or "").partition(":")
        if colon:
            self.tokenizer.src_lang = language_named(checkpoint, language_tokens(shared), source)
        self.encoder_decoder = bool(config.is_encoder_decoder)
        self.chat = self.tokenizer.chat_template is not None
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.positions: int = most_positions or positions or MAX_RELATIVE_POSITIONS
        ends = own.eos_token_id
        ends = [self.generation.turn_end, self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        self.end_ids = list(dict.fromkeys(end for end in ends if end is not None))
        self.choices = [self.answer_ids(choice) for choice in signature.decoding.choices or ()]
        self.room = max(map(len, self.choices), default=signature.decoding.max_new_tokens)
        if self.room >= self.positions:
            raise SmallfirstError(f"{signature.model} takes {self.positions:,} tokens at most. Lower --max-new-tokens.")
        self._shown: dict[int, str] = {}

    @property
    def forced(self) -> list[int]:
        """The tokens that the decoder is given before it writes."""
        return [] if self.generation.first_token is None else [self.generation.first_token]

    @property
    def limit(self) -> int:
        """How many tokens the model itself may write. The forced ones count, as they do in transformers."""
        return max(self.signature.decoding.max_new_tokens - len(self.forced) - self.generation.forced_end, 1)

    def encode(self, requests: Sequence[Request]) -> tuple[dict[int, list[int]], list[tuple[int, Output]]]:
        """Token ids by position, and an error for each request that the model cannot take."""
        limit = self.positions if self.encoder_decoder else self.positions - self.room
        texts, errors = {}, {}
        for position, request in enumerate(requests):
            try:
                texts[position] = self._text(request)
            except (SmallfirstError, TemplateError) as error:
                errors[position] = f"cannot take this input: {first_line(error)}. Mend it, or name another model"
                continue
            if len(texts[position]) > limit * MAX_CHARACTERS_PER_TOKEN:
                errors[position] = self._too_long(f"{len(texts.pop(position)):,} characters", limit)
        encoded = self.tokenizer(list(texts.values()) or [""], add_special_tokens=not self.chat, verbose=False)
        inputs = {}
        for position, ids in zip(texts, encoded["input_ids"], strict=False):
            if 0 < len(ids) <= limit:
                inputs[position] = ids
            else:
                errors[position] = self._too_long(f"{len(ids):,} tokens", limit)
        model = self.signature.model
        return inputs, [(position, Output(error=f"{model} {why}.", seconds=0.0)) for position, why in errors.items()]

    def timed_encode(self, requests: Sequence[Request]) -> tuple[dict[int, list[int]], list[tuple[int, Output]], float]:
        """With the seconds for each input, which are part of its cost."""
        began = time.perf_counter()
        inputs, refused = self.encode(requests)
        return inputs, refused, (time.perf_counter() - began) / max(len(inputs), 1)

    def _too_long(self, size: str, limit: int) -> str:
        cure = "Shorten it" if self.encoder_decoder else "Shorten it, or lower --max-new-tokens"
        return f"takes inputs of 1 to {limit:,} tokens, and this one has {size}. {cure}"

    def _text(self, request: Request) -> str:
        if request.audio:
            raise SmallfirstError("it is audio, and this model reads text")
        if request.wants_json:
            raise SmallfirstError("local engines do not enforce a response_format")
        messages = [
            message.stored() | {"role": self._role(message), "content": _content(message)}
            for message in request.chat(self.signature.system)
        ]
        if request.tools and "tools" not in str(self.tokenizer.chat_template):
            raise SmallfirstError("it has no chat template for tools")
        if self.chat:
            render = self.tokenizer.apply_chat_template
            tools = None if request.tools is None else [tool.stored() for tool in request.tools]
            fields = template_fields(request.settings) | template_fields(self.signature.extra)
            # A client's fields reach the template's variables, and never the method's own arguments.
            fields = {name: value for name, value in fields.items() if name not in inspect.signature(render).parameters}
            return str(render(messages, tools=tools, add_generation_prompt=True, tokenize=False, **fields))
        if [message["role"] for message in messages] in (["user"], ["system", "user"]):
            return "\n\n".join(message["content"] for message in messages)
        return "".join(f"{message['role']}: {message['content']}\n" for message in messages) + "assistant:"

    def _role(self, message: Message) -> str:
        """Most templates know only `system`, and drop a `developer` turn without a word."""
        known = message.role != "developer" or "developer" in str(self.tokenizer.chat_template)
        return message.role if known else "system"

    def answer_ids(self, text: str) -> list[int]:
        """A given answer as the model would write it. A plain language model goes on, and has no end token."""
        if self.forced:
            return [*self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], self.end_ids[0]]
        if self.encoder_decoder:
            return list(self.tokenizer(text_target=text, verbose=False)["input_ids"])
        ids = self.tokenizer(text if self.chat else f" {text}", add_special_tokens=False, verbose=False)["input_ids"]
        return [*ids, self.end_ids[0]] if self.chat else list(ids)

    def output(self, input_tokens: int, ids: Sequence[int], logprobs: Sequence[float], **signals: Any) -> Output:
        """`ids` includes the end token, where the model reached it."""
        if not all(map(math.isfinite, logprobs)):
            problem = f"overflowed at {self.signature.precision}. Use --precision bfloat16 or float32."
            return Output(error=f"{self.signature.model} {problem}", input_tokens=input_tokens, output_tokens=len(ids))
        ended = ids[-1] in self.end_ids
        if list(ids) in self.choices:
            text, ended = (self.signature.decoding.choices or ())[self.choices.index(list(ids))], True
        else:
            text = self.text(ids)
        return Output(
            text=text,
            logprobs=[min(logprob, 0.0) for logprob in logprobs],
            tokens=[self._show(token) for token in ids],
            input_tokens=input_tokens,
            output_tokens=len(ids),
            finish_reason="stop" if ended else "length",
            **signals,
        )

    def text(self, ids: Sequence[int]) -> str:
        return str(
            self.tokenizer.decode(ids[:-1] if ids[-1] in self.end_ids else ids, skip_special_tokens=True).strip()
        )

    def watching(self, watch: Watch | None, positions: Sequence[int], inputs: Sequence[list[int]]) -> Ends | None:
        """`watch` and the stop of loops, for a batch of the requests at `positions`."""
        stops_loops = self.generation.stops_loops and self.limit > LEAST_TOKENS
        if watch is None and not stops_loops:
            return None
        written: list[tuple[list[int], list[float]]] = [([], []) for _ in positions]

        def ends(row: int, token: int, logprob: float) -> bool:
            ids, logprobs = written[row]
            ids.append(token)
            logprobs.append(min(logprob, 0.0))
            if watch and watch(positions[row], logprobs, lambda: self.text(ids)):
                return True
            return stops_loops and ends_in_a_loop(ids, inputs[row])

        return ends

    def _show(self, token: int) -> str:
        if token not in self._shown:
            # Decoding a lone SentencePiece token would drop its space.
            piece = self.tokenizer.convert_ids_to_tokens(token) or ""
            self._shown[token] = piece.replace("▁", " ") if "▁" in piece else self.tokenizer.decode([token])
        return self._shown[token]


def _content(message: Message) -> str:
    if message.text is None:
        raise SmallfirstError("a message holds something other than text")
    return message.text
