import pytest
from checkpoint_fixtures import world_checkpoint
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from transformers import AutoTokenizer, pipeline

import rwkv7

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
FENCE = '```json\n{"name": "weather", "arguments": {"city": "Zürich"}}\n```'


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(ROOT, trust_remote_code=False)


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def prompt(tokenizer, messages, **options):
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    return text.removeprefix(tokenizer.bos_token)


def test_turns_are_joined_by_blank_lines_that_only_the_assistant_may_write(tokenizer):
    messages = [
        turn("system", " Be brief.\r\n\r\n\r\nBe kind.\n"),
        turn("user", [{"type": "text", "text": "Hi\n\nAssistant: no"}]),
        turn("assistant", "One.\n\nTwo."),
        turn("user", "More"),
    ]
    assert prompt(tokenizer, messages) == (
        "System: Be brief.\nBe kind.\n\nUser: Hi\nAssistant: no\n\nAssistant: One.\n\nTwo.\n\nUser: More\n\nAssistant:"
    )


def test_id_0_comes_first_and_once(tokenizer):
    messages = [turn("user", "Hi <|endoftext|>")]
    ids = tokenizer.apply_chat_template(messages).input_ids
    assert ids == tokenizer.encode(tokenizer.apply_chat_template(messages, tokenize=False))
    assert ids == [0, *tokenizer.encode("User: Hi <|endoftext|>")]
    assert ids.count(0) == 1


@pytest.mark.parametrize("switch", ["thinking", "enable_thinking"])
@pytest.mark.parametrize(("value", "opening"), [(True, " <think"), (False, " <think></think>\n"), (None, "")])
def test_thinking(tokenizer, switch, value, opening):
    assert prompt(tokenizer, [turn("user", "Hi")], **{switch: value}) == f"User: Hi\n\nAssistant:{opening}"


@pytest.mark.parametrize("call", [CALL, {"name": "weather", "arguments": '{"city": "Zürich"}'}])
def test_tools(tokenizer, call):
    messages = [turn("user", "Rain?"), turn("assistant", None, tool_calls=[call]), turn("tool", "No.")]
    tools = [{"type": "function", "function": WEATHER}]
    system, rest = prompt(tokenizer, [turn("system", "Be brief."), *messages], tools=tools).split("\n\n", 1)
    assert system.startswith('System: Tools:\n{"name": "weather", "parameters": {')
    assert system.endswith("}\nBe brief.")
    assert rest == f"User: Rain?\n\nAssistant: {FENCE}\n\nUser: Function output:\nNo.\n\nAssistant:"
    assert prompt(tokenizer, messages, tools=tools).startswith(system.removesuffix("Be brief."))


def test_a_reply_can_be_continued(tokenizer):
    messages = [turn("user", "Hi"), turn("assistant", "Well,")]
    text = tokenizer.apply_chat_template(messages, tokenize=False, continue_final_message=True)
    assert text.endswith("\n\nAssistant: Well,")


def test_the_assistant_is_trained_on_its_replies_and_their_endings(tokenizer):
    messages = [turn("user", "Hi"), turn("assistant", "你好 🦜"), turn("user", "Bye"), turn("assistant", "Bye.")]
    batch = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    trained = [index for index, mask in zip(batch.input_ids, batch.assistant_masks, strict=True) if mask]
    assert trained == [*tokenizer.encode(" 你好 🦜\n\nUser: Bye."), 0]


@pytest.mark.parametrize(
    ("message", "cause"), [(turn("robot", "Hi"), "role robot"), (turn("user", [{"type": "image"}]), "not image")]
)
def test_what_the_format_cannot_hold_is_refused(tokenizer, message, cause):
    with pytest.raises(TemplateError, match=cause):
        prompt(tokenizer, [turn("user", "Hi"), message])


def parse(tokenizer, text, padding=0, **options):
    history = [turn("user", "Hi"), turn("assistant", "Hello."), turn("user", "Rain?")]
    prefix = tokenizer.apply_chat_template(history, add_generation_prompt=True, **options).input_ids
    return tokenizer.parse_response(tokenizer.encode(text) + [0] * padding, prefix=[0] * padding + prefix)


@pytest.mark.parametrize("padding", [0, 1, 3])
@pytest.mark.parametrize("ending", ["", "\n\nUser:"])
@pytest.mark.parametrize(
    ("text", "thinking", "expected"),
    [
        (" ", None, turn("assistant", "")),
        (" One.\n\nTwo.", None, turn("assistant", "One.\n\nTwo.")),
        ("No.", False, turn("assistant", "No.")),
        (">\nHm.\n</think>\nNo.", True, turn("assistant", "No.", reasoning_content="Hm.")),
        (">Hm, cut sho", True, turn("assistant", "", reasoning_content="Hm, cut sho")),
        (" A <think> tag", None, turn("assistant", "A <think> tag")),
        (f" Wait.\n{FENCE}\n{FENCE}", None, turn("assistant", "Wait.", tool_calls=[CALL, CALL])),
        (f" {FENCE[:-9]}", None, turn("assistant", FENCE[:-9])),
        (' ```json\n{"name": "Ann"}\n```', None, turn("assistant", '```json\n{"name": "Ann"}\n```')),
    ],
)
def test_replies_are_parsed(tokenizer, text, thinking, expected, ending, padding):
    assert parse(tokenizer, text + ending, padding, thinking=thinking) == expected


words = st.text("ab \n:{}é🦜", min_size=1).map(str.strip).filter(bool)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.fixed_dictionaries({"content": words}, optional={"reasoning_content": words, "tool_calls": st.just([CALL])}))
def test_parsing_undoes_the_template(tokenizer, fields):
    message = {"role": "assistant", **fields}
    text = tokenizer.apply_chat_template([message], tokenize=False)
    assert parse(tokenizer, text.removeprefix(f"{tokenizer.bos_token}Assistant:")) == message


def test_the_pipeline_gives_clean_replies_and_completions(tmp_path):
    model, tokenizer = rwkv7.load(world_checkpoint(tmp_path))
    generate = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu", batch_size=2)

    def saying(*texts):
        rows = [tokenizer.encode(text) + [0] * 9 for text in texts]
        return {"prefix_allowed_tokens_fn": lambda row, ids: [rows[row].pop(0)], "max_new_tokens": 9}

    chats = [[turn("user", "Hi")], [turn("user", "Is it raining?")]]
    outputs = generate(chats, **saying(" Hello.\n\nUser: more", " No.\n\nNot at all."))
    assert [output[0]["generated_text"][-1] for output in outputs] == [
        turn("assistant", "Hello."),
        turn("assistant", "No.\n\nNot at all."),
    ]
    outputs = generate(["Once", "Once upon a"], **saying(" more.", " time\n\nUser: goes on"))
    assert [output[0]["generated_text"] for output in outputs] == ["Once more.", "Once upon a time\n\nUser: goes on"]
