"""`person`: a last stage that is no model. The references stand for its answers."""

from collections.abc import Iterator, Sequence

from smallfirst.core.example import Example
from smallfirst.core.model_signature import Decoding, Signature
from smallfirst.core.output import Output
from smallfirst.core.request import Request
from smallfirst.models.engine import Engine, Finished, Hardware, Needs
from smallfirst.models.model_config import ModelSpec

PERSON = "person"


class Person(Engine):
    """Outside a recording it writes nothing, and the row is left for someone to answer."""

    honours_settings = True
    travels = False

    @classmethod
    def sign(cls, spec: ModelSpec, decoding: Decoding, hardware: Hardware) -> Signature:
        return Signature(model=PERSON, revision="", engine=PERSON, precision="", decoding=Decoding(max_new_tokens=0))

    def generate(self, requests: Sequence[Request], needs: Needs = Needs()) -> Iterator[Finished]:
        known = (request.references if isinstance(request, Example) else () for request in requests)
        yield [(at, Output(next(iter(references), ""), seconds=0.0)) for at, references in enumerate(known)]


def is_person(signature: Signature | None) -> bool:
    return signature is not None and signature.engine == PERSON
