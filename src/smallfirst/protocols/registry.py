"""The protocols by route, and which of them a request goes to a server in."""

from urllib.parse import urlsplit

from smallfirst.core.request import Request
from smallfirst.core.signature import OPENAI_HOST, Signature
from smallfirst.protocols.anthropic.messages import Messages
from smallfirst.protocols.base import Protocol
from smallfirst.protocols.openai.chat import Chat
from smallfirst.protocols.openai.requests import CHAT, COMPLETIONS, TRANSCRIPTIONS, route_of
from smallfirst.protocols.openai.responses import Responses

PROTOCOLS: dict[str, Protocol] = {
    protocol.route: protocol for protocol in (*map(Chat, (CHAT, COMPLETIONS, TRANSCRIPTIONS)), Responses(), Messages())
}


def protocol_for(request: Request, signature: Signature) -> Protocol:
    """OpenAI itself speaks both of its own. So may any server, which is worth a try for what only one can say."""
    if signature.engine == "anthropic":
        return PROTOCOLS[Messages.route]
    original = request.original
    address = signature.server and signature.server.base_url
    speaks_both = not address or urlsplit(address).hostname == OPENAI_HOST or (original and not original.carriable)
    if signature.api is None and speaks_both and original and original.protocol == Responses.route:
        return PROTOCOLS[Responses.route]
    route = route_of(request, signature)
    return PROTOCOLS[Responses.route if route == CHAT and signature.api == "responses" else route]
