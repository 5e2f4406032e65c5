"""The command line with an engine that takes no time, so that what is measured is the rest."""

import smallfirst as sf
from smallfirst.cli.main import main
from smallfirst.core.model_signature import Signature
from smallfirst.core.output import Output
from tests.support.upstream import answer, doubt


class InstantEngine(sf.Engine):
    @classmethod
    def sign(cls, spec, decoding, hardware):
        return Signature(model=spec.model, revision="1", engine="instant", precision="exact", decoding=decoding)

    def __init__(self, signature, hardware):
        self.model = signature.model

    def generate(self, examples, needs=None):
        small = self.model == "small"
        outputs = [
            Output(
                answer(self.model, one.prompt), [-doubt(one.prompt) * small, -0.01], seconds=0.001 if small else 0.01
            )
            for one in examples
        ]
        yield list(enumerate(outputs))


if __name__ == "__main__":
    sf.register_engine("instant", InstantEngine)
    main()
