import pytest

from sidecar.config.references import ObjectName
from tests.harness.plans import messages, plan_of

GUARDED = """\
mcpServer:
  enable: true
  servers:
  - name: echo
    type: echo
    path: /echo
    config:
      volume: 3
    access:
      consumers:
      - name: a
        api_key: "${secret.keys.a}"
        allow: ["github___*"]
      - name: b
        api_key: key-of-b
  - name: public
    type: echo
    path: /public
"""
KEYS = ObjectName("higress-system", "keys")


def edit(text, keys=None):
    before = plan_of(GUARDED, secrets={KEYS: {"a": "key-of-a"}})
    return plan_of(text, before=before, secrets={KEYS: {"a": "key-of-a"} if keys is None else keys})


def granted(plan):
    return {consumer.name: consumer.api_key.get_secret_value() for consumer in plan.entries[0].access.consumers}


def test_consumers_are_read_with_their_patterns():
    plan = edit(GUARDED)
    assert granted(plan) == {"a": "key-of-a", "b": "key-of-b"}
    assert [consumer.allow for consumer in plan.entries[0].access.consumers] == [("github___*",), None]
    assert plan.entries[1].access.consumers is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("access:", "acess:"),
        ("access:", "Access:"),
        ("access:", "auth:"),
        ("    access:\n", ""),
        ("    access:\n      consumers:", "    consumers:"),
        ("    access:\n      consumers:", "      access:\n       consumers: []\n      x:"),
        ("    access:\n", "    access:\n    x:\n"),
        ("    access:\n", "    access: true\n    x:\n"),
        ("    access:\n", "    access: {}\n    x:\n"),
        ("consumers:", "consumer:"),
        ("allow:", "alow:"),
        ('allow: ["github___*"]', "allow:"),
        ('allow: ["github___*"]', "allow: github___*"),
        ('allow: ["github___*"]', 'allow: []\n        allow: ["*"]'),
        ("name: b", "name: a"),
        ('["github___*"]', '["github___*"'),
        ("      - name: b\n        api_key: key-of-b\n", "      - name b: [\n"),
    ],
)
def test_a_slip_in_access_closes_that_entry_only(old, new):
    guarded, public = edit(GUARDED.replace(old, new)).entries
    assert "closed" in guarded.access.closed
    assert guarded.access.consumers == ()
    assert (public.access.closed, public.access.consumers) == ("", None)


def test_a_slip_in_access_gets_one_message_with_the_right_spelling():
    [finding] = edit(GUARDED.replace("api_key: key", "apiKey: key")).findings
    assert "consumers[1].apiKey (a.yaml, line 15): unknown key. Did you mean api_key?" in finding.message
    [finding] = edit(GUARDED.replace("access", "acess")).findings
    assert "closed" in finding.message


def test_access_indented_too_little_closes_the_entries_that_have_none():
    text = "mcpServer:\n  servers:\n  - {name: a, type: echo, path: /a}\n  access: {consumers: []}"
    assert "mcpServer.access (a.yaml, line 4)" in plan_of(text).entries[0].access.closed


def test_new_access_that_does_not_parse_does_not_leave_the_server_open():
    guarded, public = edit(GUARDED + "    access:\n      consumers: [\n").entries
    assert public.access.closed
    assert not guarded.access.closed


@pytest.mark.parametrize("text", [GUARDED.replace("volume: 3", "volume: [3"), "}{"])
def test_a_syntax_error_elsewhere_keeps_the_grants_but_not_a_deleted_key(text):
    assert granted(edit(text)) == {"a": "key-of-a", "b": "key-of-b"}
    assert granted(edit(text, keys={})) == {"b": "key-of-b"}


def test_access_is_applied_even_when_the_rest_of_the_edit_is_broken():
    plan = edit(GUARDED.replace("volume: 3", "volume: loud").replace("key-of-b", "new-key"))
    assert plan.entries[0].config.volume == 3
    assert granted(plan) == {"a": "key-of-a", "b": "new-key"}


@pytest.mark.parametrize("keys", [{}, {"a": ""}, {"a": " \n"}, "Secret higress-system/keys does not exist."])
def test_a_consumer_without_a_key_is_refused_while_the_others_work(keys):
    plan = edit(GUARDED, keys)
    assert granted(plan) == {"b": "key-of-b"}
    assert "Consumer a is refused" in messages(plan.findings, "warning")


@pytest.mark.parametrize("key", ["${KEY}", "${secrets.keys.b}", "{{ .Values.key }}", "key-of-a", "Bearer k"])
def test_a_placeholder_a_header_or_a_shared_key_is_no_key(key):
    assert "b" not in granted(edit(GUARDED.replace("key-of-b", f'"{key}"')))


def test_an_entry_wiped_by_the_console_keeps_serving_with_its_access():
    config = "{vector: {type: milvus, host: m, port: 1}, embedding: {apiKey: k}}"
    text = GUARDED.replace("type: echo", "type: tool-search", 1).replace(
        "config:\n      volume: 3", f"config: {config}"
    )
    good = plan_of(text, secrets={KEYS: {"a": "key-of-a"}})
    wiped = "mcpServer: {enable: true, servers: [{name: echo, type: tool-search, path: /echo, config: {}}]}"
    plan = plan_of(wiped, before=good, secrets={KEYS: {"a": "key-of-a"}})
    plan = plan_of(wiped, before=plan, secrets={KEYS: {"a": "rotated"}})
    assert plan.entries[0].config == good.entries[0].config is not None
    assert granted(plan) == {"a": "rotated", "b": "key-of-b"}
    assert "missing vector configuration" in plan.entries[0].error
    assert "Higress's console" in plan.entries[0].error
