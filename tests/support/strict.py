"""Each kind of upstream under /KIND/v1, refusing what the real one refuses.

The fields that exist are read from the official SDKs' types. The other rules and their words are from the providers'
documents and from reports of their replies.
"""

import itertools
import json
import re

from aiohttp import web
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from tests.support.providers import Providers

CHAT, RESPONSES, MESSAGES = "chat/completions", "responses", "messages"
ROUTES = {
    "compatible": [CHAT],
    "reasoning": [CHAT, RESPONSES],
    "responses": [RESPONSES],
    "gemini": [CHAT],
    "anthropic": [MESSAGES],
}
FIELDS = {
    CHAT: CompletionCreateParamsStreaming.__annotations__,
    RESPONSES: ResponseCreateParamsStreaming.__annotations__,
    MESSAGES: MessageCreateParamsStreaming.__annotations__,
}
SIGNATURE = "c2lnbmVk"
STAND_IN = "skip_thought_signature_validator"
TOOLS_BESIDE_REASONING = (
    "Function tools with reasoning_effort are not supported for this model in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
)


def signatures_in(body):
    calls = (turn["tool_calls"][0] for turn in body["messages"] if turn.get("tool_calls"))
    return [call.get("extra_content", {}).get("google", {}).get("thought_signature") for call in calls]


def objections(kind, route, body):
    if kind != "compatible":
        yield from (f"Unknown parameter: '{name}'." for name in body if name not in FIELDS[route])
    if route == RESPONSES and body.get("max_output_tokens", 16) < 16:
        yield "Invalid 'max_output_tokens': integer below minimum value."
    if kind == "reasoning":
        if "max_tokens" in body:
            yield "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        if (body.get("reasoning_effort") or body.get("reasoning", {}).get("effort")) != "none":
            refused = ("temperature", "top_p", "stop", "logprobs")
            yield from (f"Unsupported parameter: '{name}'." for name in refused if name in body)
            if route == CHAT and body.get("tools"):
                yield TOOLS_BESIDE_REASONING
    if kind == "gemini":
        if "logprobs" in body:
            yield 'Invalid JSON payload received. Unknown name "logprobs": Cannot find field.'
        if not set(signatures_in(body)) <= {SIGNATURE, STAND_IN}:
            yield "Function call is missing a thought_signature in functionCall parts."
    if kind == "anthropic":
        if body.get("service_tier", "auto") not in ("auto", "standard_only"):
            yield "service_tier: Input should be 'auto' or 'standard_only'"
        if body.get("output_config", {}).get("effort", "low") not in ("low", "medium", "high", "xhigh", "max"):
            yield "output_config.effort: Input should be 'low', 'medium', 'high', 'xhigh' or 'max'"


class Strict(Providers):
    """`accepted` holds each request that passed, and `refused` counts the others. `trouble` may answer in its place."""

    def __init__(self):
        super().__init__()
        self.accepted, self.refused, self.ids = [], 0, itertools.count()
        self.trouble = lambda body: None

    def address(self, kind):
        return re.sub("/v1$", f"/{kind}/v1", self.url)

    def app(self):
        app = web.Application(client_max_size=2**25)
        app.router.add_post("/{kind}/v1/{route:.*}", self.checked)
        app.router.add_post("/{kind}/openai/v1/{route:responses}", self.checked)
        app.router.add_post("/{kind}/openai/deployments/{name}/{route:chat/completions}", self.checked)
        app.on_response_prepare.append(self.identify)
        return app

    async def identify(self, request, response):
        name = "request-id" if request.path.endswith(MESSAGES) else "x-request-id"
        self.request_id = response.headers[name] = f"req_{next(self.ids)}"

    def signature(self, request):
        is_gemini = request.match_info["kind"] == "gemini"
        return {"extra_content": {"google": {"thought_signature": SIGNATURE}}} if is_gemini else {}

    async def checked(self, request):
        kind, route = request.match_info["kind"], request.match_info["route"]
        body = await request.json()
        if route not in ROUTES[kind]:
            raise web.HTTPNotFound
        if trouble := self.trouble(body):
            status, said, headers = trouble
            return web.Response(status=status, text=json.dumps(said), headers=headers, content_type="application/json")
        if objection := next(objections(kind, route, body), None):
            self.refused += 1
            error = {"error": {"type": "invalid_request_error", "message": objection}}
            return web.json_response([error] if kind == "gemini" else error, status=400)
        self.accepted.append(body | {"route": route})
        return await {CHAT: self.handle, RESPONSES: self.response, MESSAGES: self.message}[route](request)
