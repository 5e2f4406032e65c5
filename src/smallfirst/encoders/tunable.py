"""A sentence encoder in torch, to be tuned and then exported. Needs smallfirst[local]."""

from collections.abc import Sequence

import torch
import transformers
from torch import Tensor, nn

from smallfirst.core.errors import SmallfirstError, first_line
from smallfirst.encoders.bert_graph import bert_graph
from smallfirst.encoders.download import WEIGHTS, EncoderFiles
from smallfirst.encoders.sentence import pools_first_token
from smallfirst.encoders.tokens import WindowTokenizer, padded


class TunableEncoder(nn.Module):
    """Gives the same vectors as `SentenceEncoder`, with gradients. It starts in evaluation mode, on the CPU."""

    def __init__(self, files: EncoderFiles) -> None:
        super().__init__()
        network = files.network()
        if network is None or network.name != WEIGHTS:
            raise SmallfirstError(
                f"{files.name} cannot be tuned: that needs the {WEIGHTS} of a BERT or RoBERTa model. "
                "Choose another encoder, or leave out --tune."
            )
        self.files = files
        self.tokenizer = WindowTokenizer(files)
        self.model = _load_quietly(files)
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

    def export(self) -> bytes:
        """An ONNX model, for `SentenceEncoder(files, graph)`."""
        weights = {name: value.float().cpu().numpy() for name, value in self.model.state_dict().items()}
        return bert_graph(self.model.config.to_dict(), weights)


def _load_quietly(files: EncoderFiles) -> transformers.PreTrainedModel:
    verbosity = transformers.logging.get_verbosity()
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return transformers.AutoModel.from_pretrained(files.folder, add_pooling_layer=False, dtype=torch.float32)
    except Exception as error:
        raise SmallfirstError(
            f"Cannot load the encoder {files.name}: {first_line(error)}. Check that its files are whole."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()
