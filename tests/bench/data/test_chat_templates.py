"""Every part of a chat is in the text once, whatever the template has a place for."""

import json

import jinja2
import pytest

from accum_bench.data.examples import Call, Chat, Turn
from accum_bench.data.template import ChatTemplate
from accum_bench.data.values import Names

CALL = '{"name": "f", "arguments": {"a": 1}}'
CALLS = {"calls": (Call("f", '{"a": 1}'),), "calls_as_text": CALL}
TURNS = (
    *(Turn("system", "S"), Turn("user", "Q"), Turn("assistant", "", **CALLS)),
    *(Turn("tool", '"R"'), Turn("assistant", "A")),
)
CHAT = Chat(TURNS, "", json.dumps([{"type": "function", "function": {"name": "f"}}]))
TOOLS = "{% for t in tools or [] %}has {{ t.function.name }}; {% endfor %}"
OBJECTS = (
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments.items() | list }}"
)
STRINGS = "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}"
ALTERNATES = "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ 1 / 0 }}{% endif %}"


def template(body="{{ m.content }}", start="", where="true"):
    return (
        f"{start}{{% for m in messages if {where} %}}<{{{{ m.role }}}}>{body}<end>{{% endfor %}}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )


def shown(source, chat):
    """The text with its trained spans in «», and what was not used."""

    def apply(messages, tokenize, **options):
        return jinja2.Template(source).render(messages=messages, **options)

    text, spans = ChatTemplate(apply, source, ["<end>"], unused := Names()).text_and_spans(chat)
    for span in reversed(spans):
        text = f"{text[: span.start]}«{text[span.start : span.stop]}»{text[span.stop :]}"
    return text, list(unused)


def whole(call, start="<system>S<end><user>Q<end>", result='<tool>"R"<end>'):
    return f"{start}<assistant>«{call}<end>»{result}<assistant>«A<end>»"


@pytest.mark.parametrize(
    ("source", "text", "unused"),
    [
        (template(), whole(CALL), ["tools"]),
        (
            template("{{ m.content }}" + OBJECTS + "{% endfor %}", TOOLS),
            "has f; " + whole("f[('a', 1)]"),
            [],
        ),
        (template("{{ m.content }}" + STRINGS + "{% endfor %}"), whole('f{"a": 1}'), ["tools"]),
        (
            template(start=TOOLS, where="m.role in ('user', 'assistant')"),
            whole(CALL, "has f; <user>S\n\nQ<end>", '<user>"R"<end>'),
            [],
        ),
        (
            template(ALTERNATES + "{{ m.content }}", TOOLS),
            whole(CALL, "has f; <user>S\n\nQ<end>", '<user>"R"<end>'),
            [],
        ),
        (
            template(start="{% if tools %}{{ 1 / 0 }}{% endif %}"),
            whole(CALL, f"<system>S\n\n{CHAT.tools}<end><user>Q<end>"),
            [],
        ),
    ],
    ids=["plain", "objects", "strings", "drops roles", "refuses roles", "refuses tools"],
)
def test_each_part_is_there_once(source, text, unused):
    assert shown(source, CHAT) == (text, unused)


def test_text_beside_a_call_is_not_lost():
    source = template(STRINGS + "{% else %}{{ m.content }}{% endfor %}")
    chat = Chat((Turn("user", "Q"), Turn("assistant", "A", **CALLS)), "")
    assert shown(source, chat)[0] == f"<user>Q<end><assistant>«A\n{CALL}<end>»"


def test_only_the_chosen_turns_and_parts_are_trained():
    turns = (
        Turn("user", "user", train=True),
        Turn("assistant", "A", train=False),
        Turn("assistant", " abcd", parts=((0, 2), (4, 5))),
    )
    assert shown(template("{{ m.content | trim }}"), Chat(turns, ""))[0] == (
        "<user>«user<end>»<assistant>A<end><assistant>«a»bc«d<end>»"
    )


def test_options_and_reasoning_reach_the_template_or_are_named():
    turns = (Turn("user", "Q"), Turn("assistant", "A", reasoning="T"))
    chat = Chat(turns, "", options='{"thinks": true}')
    thinks = template("{% if thinks and m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}")
    assert shown(thinks, chat) == ("<user>Q<end><assistant>«(T)A<end>»", [])
    assert shown(template(), chat) == (
        "<user>Q<end><assistant>«A<end>»",
        ["chat_template_kwargs.thinks", "reasoning"],
    )


@pytest.mark.parametrize(
    ("written", "prompted", "last"),
    [
        ("<think>\n\n</think>\n\n", "", "«<think>\n\n</think>\n\nB<end>»"),
        ("<think>\n\n</think>", "<think>\n", "<think>\n«\n</think>B<end>»"),
        ("</think>", "<think>", "«</think>B<end>»"),
        ("<think></think>", "<think></think>", "<think></think>«B<end>»"),
        ("<final> ", "", "<final> «B<end>»"),
    ],
)
def test_an_empty_think_block_is_trained_after_the_generation_prompt(written, prompted, last):
    block = f"{{% if loop.last and m.role == 'assistant' %}}{written}{{% endif %}}"
    source = template(block + "{{ m.content }}").replace("<assistant>", f"<assistant>{prompted}")
    turns = (Turn("user", "Q"), Turn("assistant", "A"), Turn("user", "R"), Turn("assistant", "B"))
    start = "<user>Q<end><assistant>«A<end>»<user>R<end><assistant>"
    assert shown(source, Chat(turns, ""))[0] == start + last
