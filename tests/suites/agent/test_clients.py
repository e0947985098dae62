"""The providers' own clients, given nothing but the variables that the daemon prints."""

import json

import pytest
from rig import KEY, setting

ASKED = [{"role": "user", "content": "What is the capital of France?"}]
MORE = {"extra_body": {"script": {"command": "ls"}}, "model": "scripted"}


@pytest.fixture(autouse=True)
def variables(box, monkeypatch):
    for name, value in {**box.proxy(), "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)


def test_openai(daemon, box, provider):
    import openai

    client, ls = openai.OpenAI(), json.dumps({"command": "ls"})
    whole = client.chat.completions.create(messages=ASKED, **MORE)
    with client.chat.completions.stream(messages=ASKED, **MORE) as stream:
        streamed = stream.get_final_completion()
    for number, reply in enumerate([whole, streamed], 1):
        said = reply.choices[0].message
        assert (said.content, said.tool_calls[0].function.arguments) == (f"answer {number}", ls)
    assert (whole.surprise, whole._request_id) == (7, "q1")

    whole = client.responses.create(input="Go", **MORE)
    with client.responses.stream(input="Go", **MORE) as stream:
        streamed = stream.get_final_response()
    for number, reply in enumerate([whole, streamed], 3):
        assert (reply.output_text, reply.output[1].arguments) == (f"answer {number}", ls)

    with pytest.raises(openai.BadRequestError, match="scripted 400"):
        client.responses.create(model="m", extra_body={"script": {"errors": [[400, {}]]}})
    assert {it["headers"]["authorization"] for it in provider.seen} == {f"Bearer {KEY}"}
    assert len(box.turns()) == 1 + 5
    assert daemon.json("ls")[0]["tokens"] == 4 * 42
    stored = [it for it in daemon.state_dir.glob("catalog.db*") if KEY.encode() in it.read_bytes()]
    assert stored == []


def test_anthropic(daemon, box, provider):
    import anthropic

    client = anthropic.Anthropic()
    whole = client.messages.create(messages=ASKED, max_tokens=9, **MORE)
    with client.messages.stream(messages=ASKED, max_tokens=9, **MORE) as stream:
        streamed = stream.get_final_message()
    for number, reply in enumerate([whole, streamed], 1):
        text, use = reply.content
        assert (text.text, use.input, reply.surprise) == (f"answer {number}", {"command": "ls"}, 7)
    assert client.messages.count_tokens(messages=ASKED, model="scripted").input_tokens == 5
    assert {it["headers"]["x-api-key"] for it in provider.seen} == {KEY}
    assert len(box.turns()) == 1 + 2
    assert daemon.json("ls")[0]["tokens"] == 2 * 42

    box.kill()
    with pytest.raises(anthropic.ConflictError, match="went back to turn 2"):
        client.messages.create(messages=ASKED, max_tokens=9, **MORE)
    assert len(provider.seen) == 3


def test_a_real_model_server(daemon, box):
    import anthropic
    import openai

    daemon.restart(setting("MODEL_URL"))
    one, other, given = openai.OpenAI(), anthropic.Anthropic(), {"model": "any"}
    chat = {"messages": ASKED, "max_tokens": 20, "extra_body": {"temperature": 0}, **given}
    respond = {"input": ASKED, "max_output_tokens": 20, "temperature": 0, **given}
    deltas = one.chat.completions.create(stream=True, **chat)
    said = ["".join(it.choices[0].delta.content or "" for it in deltas if it.choices)]
    said.append(one.chat.completions.create(**chat).choices[0].message.content)
    events = one.responses.create(stream=True, **respond)
    said.append("".join(it.delta for it in events if it.type == "response.output_text.delta"))
    said.append(one.responses.create(**respond).output_text)
    with other.messages.stream(**chat) as stream:
        said.append(stream.get_final_text())
    said.append(other.messages.create(**chat).content[0].text)
    assert all("Paris" in it for it in said), said
    assert len(box.turns()) == 1 + 6
    assert [it.text for it in box.messages() if it.role == "assistant"] == said
