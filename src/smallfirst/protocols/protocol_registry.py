"""The protocols by route, and which of them a request goes to a server in."""

from urllib.parse import urlsplit

from smallfirst.core.model_signature import AZURE_HOSTS, OPENAI_HOST, Signature
from smallfirst.core.request import Request
from smallfirst.protocols.anthropic.messages_api import Messages
from smallfirst.protocols.openai.chat_api import Chat
from smallfirst.protocols.openai.chat_requests import CHAT, COMPLETIONS, TRANSCRIPTIONS, route_of
from smallfirst.protocols.openai.responses_api import Responses
from smallfirst.protocols.protocol import Protocol

PROTOCOLS: dict[str, Protocol] = {
    protocol.route: protocol for protocol in (*map(Chat, (CHAT, COMPLETIONS, TRANSCRIPTIONS)), Responses(), Messages())
}


def protocol_for(request: Request, signature: Signature, chat_refuses: bool = False) -> Protocol:
    """OpenAI and Azure speak both of OpenAI's. So may any server, which is worth a try for what only one can say."""
    if signature.engine == "anthropic":
        return PROTOCOLS[Messages.route]
    original = request.original
    address = urlsplit((signature.server and signature.server.base_url) or f"//{OPENAI_HOST}")
    host = address.hostname or ""
    speaks_both = host == OPENAI_HOST or (host.endswith(AZURE_HOSTS) and address.path == "/openai/v1")
    asks_for_it = original and original.protocol == Responses.route and (speaks_both or not original.carriable)
    if signature.api is None and (asks_for_it or chat_refuses):
        return PROTOCOLS[Responses.route]
    route = route_of(request, signature)
    return PROTOCOLS[Responses.route if route == CHAT and signature.api == "responses" else route]
