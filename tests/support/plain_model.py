"""What the engines are held to."""

from functools import cache

import torch
import transformers

from tests.support.tiny_models import SMALL, tiny_model


def path(kind):
    return SMALL if kind == "flan-t5-small" else kind if "/" in kind else tiny_model(kind)


class Plain:
    """transformers as its documentation uses it: one input at a time, with no padding."""

    def __init__(self, kind):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(path(kind))
        self.two_sided = transformers.AutoConfig.from_pretrained(path(kind)).is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if self.two_sided else transformers.AutoModelForCausalLM
        self.model = auto.from_pretrained(path(kind), dtype=torch.float32).eval()

    def ids(self, prompt):
        if self.tokenizer.chat_template is None:
            return self.tokenizer(prompt).input_ids
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    def generate(self, prompt, beams=1):
        ids = self.ids(prompt)
        found = self.model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False, num_beams=beams)[0]
        return found[1 if self.two_sided else len(ids) :].tolist()

    @torch.no_grad()
    def forward(self, prompt, answer):
        """Log-probs over the vocabulary, and each decoder layer's states, at the positions that predict `answer`."""
        ids = self.ids(prompt)
        if self.two_sided:
            result = self.model(torch.tensor([ids]), labels=torch.tensor([answer]), output_hidden_states=True)
            return result.logits[0].log_softmax(-1), [layer[0] for layer in result.decoder_hidden_states]
        result = self.model(torch.tensor([ids + answer]), output_hidden_states=True)
        span = slice(len(ids) - 1, -1)
        return result.logits[0, span].log_softmax(-1), [layer[0, span] for layer in result.hidden_states]

    def logprobs(self, prompt, answer):
        return self.forward(prompt, answer)[0][range(len(answer)), answer].numpy()

    def text(self, answer):
        return self.tokenizer.decode(answer, skip_special_tokens=True).strip()


plain = cache(Plain)
