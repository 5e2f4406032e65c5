"""The rules by name."""

import re
from collections.abc import Callable

from smallfirst.core.errors import SmallfirstError, unknown
from smallfirst.core.lazy_imports import is_import_path
from smallfirst.core.output_table import Outputs
from smallfirst.rules import chow_rules
from smallfirst.rules.agreement import Agreement, SecondOpinion
from smallfirst.rules.auto import Auto
from smallfirst.rules.consistency import Consistency
from smallfirst.rules.custom_rule import CustomRule
from smallfirst.rules.post_hoc.post_hoc_rules import RECIPES, PostHoc, PostHocProb
from smallfirst.rules.post_hoc.transformer import PostHocTransformer
from smallfirst.rules.proxy_router import RouteOnly
from smallfirst.rules.rule import Rule
from smallfirst.rules.verifier import Verified

ORACLE = "oracle"  # reads the qualities, so only `compare` has it
PROXY = RouteOnly.name  # reads the input, and so needs --proxy
_OWN, _NEXT = ["decoder_embedding"], ["decoder_embedding", "next_first_embedding"]

# Each is called with the rule's name and the recipe.
RULES: dict[str, Callable[[str, str], Rule]] = {
    "random": lambda *_: chow_rules.Random(),
    "chow-sum": lambda *_: chow_rules.ChowSum(),
    "chow-average": lambda *_: chow_rules.ChowAverage(),
    "chow-quantile-best": lambda *_: chow_rules.ChowQuantileBest(),
    "margin": lambda *_: chow_rules.Margin(),
    "entropy": lambda *_: chow_rules.Entropy(),
    "post-hoc-quantile": PostHoc,
    "post-hoc-prob": lambda name, recipe: PostHocProb(name, recipe, sort=False),
    "post-hoc-sorted-prob": lambda name, recipe: PostHocProb(name, recipe, sort=True),
    "post-hoc-embed-1": lambda name, recipe: PostHoc(name, recipe, _OWN),
    "post-hoc-embed-1+2": lambda name, recipe: PostHoc(name, recipe, _NEXT),
    "post-hoc-embed-enc+dec-1": lambda name, recipe: PostHoc(name, recipe, [*_OWN, "encoder_embedding"]),
    "post-hoc-embed-enc+dec-1+2": lambda name, recipe: PostHoc(
        name, recipe, [*_NEXT, "encoder_embedding", "next_encoder_embedding"]
    ),
    "post-hoc-transformer": lambda *_: PostHocTransformer(),
    "consistency": lambda *_: Consistency(),
    "verifier": lambda *_: Verified(),
    "auto": lambda *_: Auto(),
    "agreement": lambda *_: Agreement(),
}

_CURES = {
    "verdict": "verdicts, which `record --verifier` stores",
    "logprobs": "log-probs",
    "runner_up_logprobs": "runner-up log-probs, which the transformers engine records",
    "entropies": "entropies, which the transformers engine records",
    "decoder_embedding": "embeddings, which `record --embeddings` stores",
    "next_first_embedding": "the large model's embeddings, which `record --embeddings` stores",
    "encoder_embedding": "an encoder's embeddings, which `record --embeddings` stores for encoder-decoder models",
    "next_encoder_embedding": "the embeddings of the large model's encoder",
}


def make_rule(name: str, recipe: str = RECIPES[0]) -> Rule:
    if recipe not in RECIPES:
        raise unknown("recipe", recipe, RECIPES)
    if is_import_path(name):
        return CustomRule(name)
    key = name.casefold()
    if key in RULES:
        return RULES[key](key, recipe)
    if level := re.fullmatch(r"chow-quantile-(-?\d*\.?\d+(?:e-\d+)?)", key):
        if not 0 <= float(level[1]) <= 1:
            raise SmallfirstError(f"The level in {name} is not between 0 and 1. Give one such as chow-quantile-0.4.")
        return chow_rules.ChowQuantile(float(level[1]))
    if count := re.fullmatch(r"consistency-([1-9]\d{0,2})", key):
        return Consistency(int(count[1]))
    if key == ORACLE:
        raise SmallfirstError("The oracle reads both models' qualities, so it cannot run live. Choose another --rule.")
    if key == SecondOpinion.name:
        return SecondOpinion()
    if key == PROXY:
        return RouteOnly()
    raise unknown("rule", name, [*RULES, "chow-quantile-0.4", PROXY, ORACLE, "package.module:Class"])


def lacking(rule: Rule, outputs: Outputs) -> str | None:
    """Why the rule can score none of `outputs`, if that is so."""
    if isinstance(rule, Agreement) and not outputs.context.earlier:
        return "needs a third model to compare answers with"
    if isinstance(rule, Auto) and not any(outputs.has(name).any() for name in ("logprobs", "text", "tool_calls")):
        return "needs log-probs or answers"
    if outputs.has(*rule.needs).any():
        return None
    name = next((name for name in rule.needs if not outputs.has(name).any()), rule.needs[-1])
    if name.startswith("samples:"):
        return f"needs samples, which `record --samples {name.partition(':')[2]}` stores"
    return f"needs {_CURES.get(name, name)}"
