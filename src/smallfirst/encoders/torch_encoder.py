"""A sentence encoder in torch, to be tuned and then exported. Needs smallfirst[local]."""

from collections.abc import Sequence

import torch
import transformers
from torch import Tensor, nn

from smallfirst.core.errors import SmallfirstError
from smallfirst.encoders.bert_graph import bert_graph
from smallfirst.encoders.encoder_files import WEIGHTS, network_of
from smallfirst.encoders.sentence_encoder import pools_first_token
from smallfirst.encoders.token_windows import WindowTokenizer, padded
from smallfirst.models.checkpoints import Checkpoint
from smallfirst.models.local.torch_weights import load_weights


class TunableEncoder(nn.Module):
    """Gives the same vectors as `SentenceEncoder`, with gradients. It starts in evaluation mode, on the CPU."""

    def __init__(self, files: Checkpoint) -> None:
        super().__init__()
        network = network_of(files)
        if network is None or network.name != WEIGHTS:
            raise SmallfirstError(
                f"{files.model} cannot be tuned: that needs the {WEIGHTS} of a BERT or RoBERTa model. "
                "Choose another encoder, or leave out --tune."
            )
        self.files = files
        self.tokenizer = WindowTokenizer(files)
        self.model, _ = load_weights(transformers.AutoModel, files, "cpu", packed=False, add_pooling_layer=False)
        self.width: int = self.model.config.hidden_size
        self._first_token = pools_first_token(files)
        # Few words are in any one batch, yet their table is up to four fifths of what the optimizer would step.
        self.model.embeddings.word_embeddings.requires_grad_(False)
        self.eval()

    def forward(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """A vector of length 1 for each list of ids from `tokenizer`."""
        ids, mask = (torch.from_numpy(array).to(self.model.device) for array in padded(rows))
        states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        pooled = states[:, 0] if self._first_token else (states * mask[:, :, None]).sum(1)
        return nn.functional.normalize(pooled, dim=1)

    def export(self, int8: bool = False) -> bytes:
        """An ONNX model, for `SentenceEncoder(files, graph)`."""
        weights = {name: value.float().cpu().numpy() for name, value in self.model.state_dict().items()}
        return bert_graph(self.model.config.to_dict(), weights, int8)
