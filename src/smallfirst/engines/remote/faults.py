"""The ways in which a server's log-probs break, each with its cure."""

from collections import Counter

from smallfirst.core.output import Output
from smallfirst.core.progress import log

FAULTS = {
    "missing": "gives no log-probs. Upgrade the server, or switch them on in it. Ollama has them for chat only, vLLM "
    "drops them under include_reasoning: false, and whisper-1 has none",
    "refused": "refuses the logprobs parameter. Reasoning models take it only with "
    'extra = { reasoning_effort = "none" } in models.toml, if at all',
    "invalid": "gives values that are no log-probs. In vLLM, set --logprobs-mode raw_logprobs",
    "speculative": "gives 0.0 for tokens that it never measured. Switch off speculative decoding (the draft model)",
    "reasoning": "mixes reasoning tokens into its log-probs. Switch thinking off, on the server or with extra in "
    "models.toml",
    "marker": "gives a marker such as -9999 in place of a log-prob. Decode at temperature 0, so that each token is "
    "among the measured ones",
    "tool-call": "gives no log-probs for tool calls. vLLM does give them",
    "refusal": "refuses some inputs",
    "json": "writes invalid JSON. Use a server that enforces response_format, or raise the limit on tokens",
}
SERVER_DOWN = "server"  # the fault of a failed request, where the input was not to blame
OF_THE_SERVER = ("missing", "refused", "invalid", "speculative", "reasoning", "marker")  # and not of one input


class Faults(Counter[str]):
    """One model's broken signals. Each kind is named the first time."""

    def note(self, model: str, output: Output) -> None:
        if output.fault:
            self[output.fault] += 1
            if self[output.fault] == 1:
                log.warning(f"{output.error or f'{model} {FAULTS[output.fault]}.'} Such outputs defer.")
