"""The ways in which a model's outputs and log-probs break, each with its cure."""

from collections import Counter

from smallfirst.core.output import Failure, Output
from smallfirst.core.progress import log

# Why a student cannot answer.
RARE = "rare"
NOVEL = "novel"
OTHER_TASK = "other-task"

FAULTS = {
    "missing": "gives no log-probs. Upgrade the server, or switch them on in it. Ollama has them for chat only, vLLM "
    "drops them under include_reasoning: false, and whisper-1 has none",
    "refused": "refuses the logprobs parameter. Reasoning models take it only with "
    'extra = { reasoning_effort = "none" } in models.toml, if at all',
    "invalid": "gives values that are no log-probs. In vLLM, set --logprobs-mode raw_logprobs",
    "speculative": "gives 0.0 for tokens that it never measured. Switch off speculative decoding (the draft model)",
    "zeros": "gives 0.0 for every log-prob, so it does not measure them. Switch them on in the server",
    "thinking": "reaches the limit on tokens before it has finished thinking. Raise thinking_tokens in models.toml",
    "reasoning": "mixes reasoning tokens into its log-probs. Switch thinking off, on the server or with extra in "
    "models.toml",
    "marker": "gives a marker such as -9999 in place of a log-prob. Decode at temperature 0, so that each token is "
    "among the measured ones",
    "tool-call": "gives no log-probs for tool calls. vLLM does give them",
    "refusal": "refuses some inputs",
    "json": "writes invalid JSON. Use a server that enforces response_format, or raise the limit on tokens",
}
CUT_OFF = "reaches the limit on tokens. Raise the limit, if that is common"
# The faults of a failed request, where the input was not to blame.
SERVER_DOWN = "server"
TIMEOUT = "timeout"
UNANSWERED = ("refusal", "thinking", RARE, NOVEL, OTHER_TASK)  # whatever the rule says
OF_THE_SERVER = ("missing", "refused", "invalid", "speculative", "zeros", "reasoning", "marker")  # and not of one input


def failed_output(model: str, failure: Failure, timed_out: bool = False) -> Output:
    fault = TIMEOUT if timed_out else None if failure.blames_input else SERVER_DOWN
    return Output(error=f"{model} {failure}. {cure_for(failure, timed_out)}", fault=fault, failure=failure)


def cure_for(failure: Failure, timed_out: bool) -> str:
    if timed_out:
        return "Check the server, or raise its timeout."
    if failure.status in (401, 403):
        return "Check its key: models.toml names the variable as api_key_env."
    if failure.status == 402:
        return "Its account is out of credit, or at its spend limit. Add some, or raise that."
    if failure.status == 404:
        return "Check the model's name, which may have been retired, and the address, which usually ends in /v1."
    if failure.status == 429:
        return "Check your quota, or lower its concurrency in models.toml."
    if failure.blames_input:
        return "Mend the input, or the model's settings."
    if (failure.status or 0) >= 500:
        return "Check the server."
    return "Check the server, the model's name, and the address, which usually ends in /v1."


class Faults(Counter[str]):
    """One model's broken signals. Each kind is named the first time."""

    def note(self, model: str, output: Output) -> None:
        if output.fault:
            self[output.fault] += 1
            if self[output.fault] == 1:
                log.warning(
                    f"{output.error or f'{model} {FAULTS.get(output.fault, output.fault)}.'} Such outputs defer."
                )
