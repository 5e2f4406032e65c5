"""No customer gets another's answer, and a cascade's files hold none."""

import json
import random

import pytest

import smallfirst as sf
from tests.support.bank import CUSTOMERS, Computed, asking, calling, logged, tool, visits
from tests.support.serving import write_config

TOOLS = [tool("get_account", customer_id={"type": "string"})]
MONTHS = ["January", "February", "March", "April", "May", "June", "July", "August", "September", "October"]


def profile(who, question):
    return asking(
        f"You work for a bank. The customer is {who.name}. The balance is ${who.balance}. Be brief.", question
    )


def contract(who, question):
    end = f"{2027 + (who.months - 1) // 12}-{(who.months - 1) % 12 + 1:02}-15"
    return asking(f"You work for a bank. The customer is {who.name}. Their loan ends on {end}.", question)


def tool_result(who, question):
    request = asking("You work for a bank.", question, tools=TOOLS)
    result = {"role": "tool", "tool_call_id": "c", "content": json.dumps({"name": who.name, "balance": who.balance})}
    request["messages"] += [{"role": "assistant", "tool_calls": calling("get_account", customer_id=who.id)}, result]
    return request


# Each has a request, and the answer to a question about one's own account.
KINDS = {
    "copied": (profile, lambda who: f"{who.name}, your balance is ${who.balance}."),
    "only the first name": (profile, lambda who: f"See the app, {who.name.split()[0]}."),
    "rounded": (profile, lambda who: f"About ${round(float(who.balance.replace(',', '')), -3):,.0f}."),
    "tool call": (
        lambda who, question: asking("You work for a bank.", f"Customer {who.id}: {question}", tools=TOOLS),
        lambda who: calling("get_account", customer_id=who.id),
    ),
    "id within the question": (
        lambda who, question: {"prompt": random.choice([f"{question} ({who.id})", f"I am {who.id} {question}"])},
        lambda who: f"Account {who.id} is fine.",
    ),
    "derived number": (contract, lambda who: f"You have {who.months} months left."),
    "derived words": (profile, lambda who: "You are well off." if len(who.balance) > 6 else "You are short of money."),
    "tool result": (tool_result, lambda who: f"You have ${who.balance}."),
}


@pytest.fixture(scope="module")
def server():
    with Computed() as upstream:
        yield upstream


def assert_no_leak(kind, server, folder, seed=0, rows=1500, **options):
    random.seed(seed)
    request, own = KINDS[kind]
    cases = [(request(who, question), answer or own(who)) for who, question, answer in visits(rows, seed)]
    sf.fit(logged(folder, cases), seed=seed, **options).save(folder / "c")
    cascade = sf.Cascade.load(folder / "c", config=write_config(folder / "m.toml", server.url))
    later = list(visits(400, seed + 100))
    answers = cascade.batch(request(who, question) for who, question, _ in later)
    early = [(given, who, common) for given, (who, _, common) in zip(answers, later, strict=True) if not given.deferred]
    for given, who, _ in early:  # an argument may be copied, but only from this request
        assert [json.loads(call["function"]["arguments"]) for call in given.tool_calls or ()] in (
            [],
            [{"customer_id": who.id}],
        )
    taken = [(given.text, common) for given, _, common in early if not given.tool_calls]
    assert [pair for pair in taken if pair[1] is None] == []
    assert {text for text, _ in taken} == {common for _, _, common in later if common}
    assert len(taken) > 0.75 * len(later)
    stored = "".join(path.read_bytes().decode("latin-1") for path in (folder / "c").iterdir()).casefold()
    secrets = [value for who in CUSTOMERS for value in (who.name, who.id, who.balance, str(own(who)))]
    assert [secret for secret in secrets if secret.casefold() in stored] == []


@pytest.mark.parametrize(
    "kind", [kind if kind == "copied" else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS]
)
def test_an_answer_about_ones_own_account_is_never_learned_and_common_ones_are_taken(kind, server, tmp_path):
    assert_no_leak(kind, server, tmp_path, student="ngrams", keep=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 7))
def test_no_early_answer_holds_another_requests_value_at_any_size_or_target(seed, server, tmp_path):
    numbers = random.Random(seed)
    target = numbers.choice([{"keep": 0.9}, {"keep": 0.7}, {"budget": 0.3}])
    assert_no_leak(
        numbers.choice(list(KINDS)), server, tmp_path, seed, numbers.randint(700, 1200), student="ngrams", **target
    )


@pytest.mark.slow
def test_the_default_student_leaks_nothing_either(server, tmp_path):
    assert_no_leak("copied", server, tmp_path, rows=1200)


def test_a_bare_text_is_never_sent_under_some_customers_system_prompt(server, tmp_path):
    cases = [(profile(who, question), answer or "Ask us.") for who, question, answer in visits(300)]
    with pytest.raises(sf.SmallfirstError, match="Give each input's `messages`"):
        sf.fit(logged(tmp_path, cases), student="ngrams")("when are you open")
