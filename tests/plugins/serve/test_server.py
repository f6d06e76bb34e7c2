"""The real server on loopback gives what the model gives in Python."""

import base64
import contextlib
import http.client
import io
import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from sentence_transformers import CrossEncoder, SentenceTransformer

from aitune._builtin.cli import main
from aitune_serve.streaming import TextStreamer
from pretrained_support import byte_tokenizer, client_of, eventually, served_here, tune_into

pytestmark = pytest.mark.slow

TEXTS = ["a cat", "the quick brown fox jumps", "z", "seven 7 and eight 8.", "b c d e f g"]
HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"messages": HELLO, "max_tokens": 100_000, "temperature": 0}


def connect(url):
    return contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=120))


def ask(url, path, body=None, **headers):
    """The status, and the JSON or text."""
    with connect(url) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        response = connection.getresponse()
        text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.headers["content-type"] else text


def metric(url, name, **labels):
    families = text_string_to_metric_families(ask(url, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def refusal(url, path, body):
    status, answer = ask(url, path, body)
    return f"{status} {answer['error']['message']}"


def file_of(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def tone(seconds):
    time = np.arange(int(seconds * 16000), dtype=np.float32) / 16000
    return 0.3 * np.sin(2 * np.pi * (300 + 20 * time) * time)


def wav(samples):
    return file_of(lambda file: soundfile.write(file, samples, 16000, "FLOAT", format="WAV"))


def assert_alike(actual, expected):
    if isinstance(expected, (list, dict)):
        assert len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_alike(actual[key], expected[key])
    else:
        assert actual == (pytest.approx(expected, abs=1e-4) if isinstance(expected, (float, np.floating)) else expected)


@pytest.fixture(scope="module")
def embeddings(checkpoint_of):
    with served_here(checkpoint_of("embedder"), max_body_mb=1, max_input_chars=5000) as url:
        yield url


@pytest.fixture(scope="module")
def chat(checkpoint_of):
    with served_here(checkpoint_of("chat"), max_requests=4) as url:
        yield url


@pytest.fixture(scope="module")
def continuation(folder_of):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of("chat"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of("chat"))

    def answer(messages, count):
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        return tokenizer.decode(model.generate(**inputs, max_new_tokens=count)[0, -count:])

    return answer


def test_embeddings(embeddings, folder_of):
    model, client = SentenceTransformer(str(folder_of("embedder")), device="cpu"), client_of(embeddings)
    for options in ({}, {"encoding_format": "float"}):  # the client's default is base64
        answer = client.embeddings.create(model="any", input=TEXTS, **options)
        np.testing.assert_allclose([item.embedding for item in answer.data], model.encode(TEXTS), atol=1e-5)
    assert [item.index for item in answer.data] == [0, 1, 2, 3, 4]
    assert answer.usage.prompt_tokens == sum(map(len, model.tokenizer(TEXTS)["input_ids"]))


def test_concurrent_clients_get_their_own_embeddings_and_a_bad_one_fails_alone(embeddings, folder_of):
    texts = [f"text {'x ' * (index % 9)}{index}" for index in range(96)]
    with ThreadPoolExecutor(16) as pool:
        bodies = [{"input": text if index % 8 else 7} for index, text in enumerate(texts)]
        answers = list(pool.map(lambda body: ask(embeddings, "/v1/embeddings", body), bodies))
    expected = SentenceTransformer(str(folder_of("embedder")), device="cpu").encode(texts)
    for index, (status, answer) in enumerate(answers):
        assert status == (200 if index % 8 else 400)
        if status == 200:
            np.testing.assert_allclose(answer["data"][0]["embedding"], expected[index], atol=1e-5)
    assert (
        metric(embeddings, "aitune_request_seconds_count") >= 84 and metric(embeddings, "aitune_batch_size_sum") >= 84
    )
    assert metric(embeddings, "aitune_requests_total", status="400") >= 12
    assert metric(embeddings, "aitune_tuned_calls_total") > 0
    assert "aitune_fallback_calls_total" in ask(embeddings, "/metrics")[1]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"{", "400 The body: Invalid JSON"),
        (b"\xff\xfe", "400 The body: Invalid JSON"),
        (b'{"input": "\\ud800"}', "400 The body: Invalid JSON"),
        ({}, "400 input: Field required"),
        ({"input": []}, "400 input: "),
        ({"input": [[1, 2]]}, "400 input.0: Input should be a valid string"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": ["a", "a " * 300]}, "400 input[1] makes 302 tokens, and the model takes at most 256"),
        ({"input": "a" * 5001}, "400 input[0] has 5001 characters"),
        ({"input": "a", "dimensions": 3}, "400 This model's embeddings have 16"),
        ({"input": "a" * 1_000_000}, "413 The body is larger than 1 MB"),
        ([b" " * 100_000] * 11, "413"),  # in chunks, with no declared length
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(embeddings, body, expected):
    assert expected in refusal(embeddings, "/v1/embeddings", body)


def test_another_models_route_names_this_ones(embeddings):
    with pytest.raises(openai.NotFoundError, match="POST /v1/embeddings"):
        client_of(embeddings).chat.completions.create(model="any", messages=HELLO)


def test_reranking_with_truncation(checkpoint_of, folder_of):
    documents = [*TEXTS, "long " * 600]
    expected = CrossEncoder(str(folder_of("reranker")), device="cpu").rank("a fox", documents, top_k=6)
    with served_here(checkpoint_of("reranker"), truncate=True) as url:
        body = {"query": "a fox", "documents": documents, "return_documents": True}
        results = ask(url, "/v1/rerank", body)[1]["results"]
        as_objects = [{"text": document} for document in documents]
        assert_alike(ask(url, "/v1/rerank", {**body, "documents": as_objects})[1]["results"], results)
        assert len(ask(url, "/v1/rerank", {**body, "top_n": 2})[1]["results"]) == 2
    assert_alike(
        [[r["index"], r["relevance_score"]] for r in results], [[e["corpus_id"], e["score"]] for e in expected]
    )
    assert all(result["document"]["text"] == documents[result["index"]] for result in results)


def test_chat_whole_and_streamed(chat, continuation):
    create, expected = client_of(chat).chat.completions.create, continuation(HELLO, 30)
    options = {"model": "any", "messages": HELLO, "max_tokens": 30, "temperature": 0}
    whole = create(**options)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len("user: hello\nassistant:"), 30)
    *chunks, last = create(**options, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected and len(chunks) > 5
    assert chunks[-1].choices[0].finish_reason == "length" and last.usage == whole.usage
    stop = expected[10:13]
    stopped = create(**options, stop=stop).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (expected[: expected.index(stop)], "stop")
    assert create(**{**options, "temperature": 2}).choices[0].message.content != expected
    assert metric(chat, "aitune_tuned_calls_total") > 0 == metric(chat, "aitune_fallback_calls_total")


def test_concurrent_chats_get_their_own_answers(chat, continuation):
    chats = [[{"role": "user", "content": text}] for text in TEXTS[:3] * 2]
    with ThreadPoolExecutor(3) as pool:
        bodies = [{**ENDLESS, "messages": messages, "max_tokens": 40} for messages in chats]
        answers = list(pool.map(lambda body: ask(chat, "/v1/chat/completions", body)[1], bodies))
    assert [a["choices"][0]["message"]["content"] for a in answers] == [continuation(one, 40) for one in chats]


def test_a_seed_fixes_a_sampled_answer_among_other_requests(chat):
    bodies = [{**ENDLESS, "max_tokens": 30, "temperature": 2, "seed": seed} for seed in (1, 2, 1)]
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda body: ask(chat, "/v1/chat/completions", body)[1], bodies)
    first, other, again = (answer["choices"][0]["message"]["content"] for answer in answers)
    assert first == again != other


def test_a_full_server_says_so_and_clients_that_leave_free_their_places(chat):
    left = metric(chat, "aitune_requests_total", status="499")
    with contextlib.ExitStack() as stack:
        for stream in (False, True, False, True):
            connection = stack.enter_context(connect(chat))
            connection.request("POST", "/v1/chat/completions", json.dumps({**ENDLESS, "stream": stream}))
        eventually(lambda: metric(chat, "aitune_requests_in_flight") == 4)
        assert refusal(chat, "/v1/chat/completions", ENDLESS).startswith("503 4 requests are in flight")
        assert ask(chat, "/health") == (200, {"status": "ok"})
    eventually(lambda: metric(chat, "aitune_requests_total", status="499") == left + 4)
    # All four threads that generate were taken, so this is answered only if generation ended too.
    assert ask(chat, "/v1/chat/completions", {**ENDLESS, "max_tokens": 2})[0] == 200


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_tokens": 1 << 17}, "room for 131072"),
        ({"messages": []}, "messages: "),
        ({"n": 2}, "does not support n"),
        ({"tools": [{"type": "function"}]}, "does not support tools"),
        ({"temperature": -1}, "temperature: "),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content"),
    ],
)
def test_a_chat_that_cannot_be_answered_as_asked_is_refused(chat, fields, expected):
    message = refusal(chat, "/v1/chat/completions", {**ENDLESS, "max_tokens": 2, **fields})
    assert message.startswith("400") and expected in message


def test_streamed_text_splits_no_character_and_keeps_what_only_began_like_a_stop():
    tokenizer, pieces = byte_tokenizer(), []
    streamer = TextStreamer(tokenizer, ["END"], pieces.append)
    for token in [0, *tokenizer("é猫 ENx EN")["input_ids"]]:
        streamer.put(torch.tensor([token]))
    streamer.end()
    assert pieces == ["é", "猫", " ", "ENx", " ", "EN"]


def test_transcription(folder_of, tmp_path):
    name, clip = str(folder_of("speech")), tone(2)
    pipe = transformers.pipeline("automatic-speech-recognition", name, device="cpu")
    expected = pipe(clip, generate_kwargs={"num_beams": 1, "language": "en"})["text"].strip()
    soundfile.write(tmp_path / "sample.flac", tone(0.5), 8000)
    with served_here(tune_into(tmp_path, name, "--data", tmp_path / "sample.flac")) as url:
        create = client_of(url).audio.transcriptions.create
        answer = create(model="any", file=("a.wav", wav(clip)), language="en")
        assert answer.text == expected != "" and answer.usage.seconds == 2
        assert create(model="any", file=("a.wav", wav(clip)), language="en", response_format="text").strip() == expected
        for options, cause in (({"file": b"no sound"}, "no WAV"), ({"file": wav(clip), "language": "xx"}, "language")):
            with pytest.raises(openai.BadRequestError, match=cause):
                create(model="any", **options)
        assert refusal(url, "/v1/audio/transcriptions", {"file": "a.wav"}).startswith("400 Send the audio")
        assert metric(url, "aitune_tuned_calls_total") > 0


def test_pictures(checkpoint_of, folder_of):
    from diffusers import DiffusionPipeline

    pipe = DiffusionPipeline.from_pretrained(folder_of("painter"))
    with served_here(checkpoint_of("painter")) as url:
        generate = client_of(url).images.generate
        answer = generate(prompt="a fox", n=2, size="24x16", extra_body={"seed": 5, "num_inference_steps": 3})
        with pytest.raises(openai.BadRequestError, match="divisible by 8"):
            generate(prompt="a fox", size="20x20")
    for seed, item in zip((5, 6), answer.data, strict=True):
        generator = torch.Generator().manual_seed(seed)
        (expected,) = pipe("a fox", height=16, width=24, num_inference_steps=3, generator=generator).images
        actual = Image.open(io.BytesIO(base64.b64decode(item.b64_json)))
        np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), atol=1)


@pytest.mark.parametrize(
    ("name", "task", "inputs", "parameters"),
    [
        ("classifier", "text-classification", TEXTS, {"top_k": 2}),
        ("classifier", "text-classification", TEXTS, {"top_k": None}),
        ("tagger", "token-classification", TEXTS, {"aggregation_strategy": "simple"}),
        ("filler", "fill-mask", [f"{text} [MASK]" for text in TEXTS], {}),
        ("entailment", "zero-shot-classification", TEXTS, {"candidate_labels": ["cat", "fox"]}),
    ],
)
def test_predict_on_text(checkpoint_of, folder_of, name, task, inputs, parameters):
    expected = transformers.pipeline(task, str(folder_of(name)), device="cpu")(inputs, **parameters)
    with served_here(checkpoint_of(name, "--task", task)) as url:
        assert_alike(ask(url, "/predict", {"inputs": inputs, "parameters": parameters})[1]["outputs"], expected)
        assert "takes no threshold" in refusal(url, "/predict", {"inputs": "a", "parameters": {"threshold": 0.5}})
        assert "at most 256" in refusal(url, "/predict", {"inputs": "[MASK] " * 300, "parameters": parameters})


def test_a_classifier_truncates_when_the_server_is_told_to(checkpoint_of, folder_of):
    texts = ["a cat", "long " * 600]
    pipe = transformers.pipeline("text-classification", str(folder_of("classifier")), device="cpu")
    with served_here(checkpoint_of("classifier", "--task", "text-classification"), truncate=True) as url:
        assert_alike(
            ask(url, "/predict", {"inputs": texts})[1]["outputs"], pipe(texts, truncation=True, max_length=256)
        )
        body = {"inputs": "a", "parameters": {"truncation": True}}
        assert "takes no truncation. It takes top_k" in refusal(url, "/predict", body)


def test_the_model_is_listed_and_other_servers_sampling_fields_are_refused(chat):
    assert [model.id for model in client_of(chat).models.list()] == ["tuned"]
    body = {**ENDLESS, "max_tokens": 1}
    assert "400 This server does not support top_k" in refusal(chat, "/v1/chat/completions", {**body, "top_k": 1})
    assert ask(chat, "/v1/chat/completions", {**body, "repetition_penalty": 1.0})[0] == 200


def test_predict_on_a_picture_takes_bytes_and_never_a_path(checkpoint_of, folder_of, tmp_path):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8))
    picture.save(tmp_path / "a.png")
    encoded = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    expected = transformers.pipeline("image-classification", str(folder_of("vision")), device="cpu")(picture)
    with served_here(checkpoint_of("vision")) as url:
        answer = ask(url, "/predict", {"inputs": [encoded, f"data:image/png;base64,{encoded}"]})[1]
        assert_alike(answer["outputs"], [expected] * 2)
        assert "400 inputs[0] is not base64" in refusal(url, "/predict", {"inputs": str(tmp_path / "a.png")})
        assert "400 inputs[1] is no whole picture" in refusal(url, "/predict", {"inputs": [encoded, encoded[:400]]})


def test_predict_on_audio(checkpoint_of, folder_of):
    clips = [tone(1), tone(1.5)]
    expected = transformers.pipeline("audio-classification", str(folder_of("audio")), device="cpu")(clips)
    with served_here(checkpoint_of("audio")) as url:
        encoded = [base64.b64encode(wav(clip)).decode() for clip in (*clips, tone(0.01))]
        assert_alike(ask(url, "/predict", {"inputs": encoded[:2]})[1]["outputs"], expected)
        assert "must last 0.1 to 600" in refusal(url, "/predict", {"inputs": encoded})


def test_the_command_names_what_keeps_it_from_starting(checkpoint_of, capsys):
    file = str(checkpoint_of("embedder"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in (
            (["missing.ait"], "no checkpoint missing.ait"),
            ([file, "--api-key", ""], "API key is empty"),
            ([file, "--port", str(taken.getsockname()[1])], "Cannot listen"),
            ([file, "--port", "0", "--device", "abacus"], "is not a device"),
        ):
            assert main(["serve", *arguments]) == 1 and cause in capsys.readouterr().err


def test_the_command_binds_loopback_asks_for_its_key_and_finishes_requests_on_sigterm(checkpoint_of, monkeypatch):
    command = [sys.executable, "-m", "aitune", "serve", checkpoint_of("chat"), "--port", "0"]
    monkeypatch.setenv("AITUNE_API_KEY", "secret")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:") and ask(url, "/health")[0] == 200
            assert ask(url, "/metrics")[0] == 401
            with pytest.raises(openai.AuthenticationError):
                client_of(url, "wrong").chat.completions.create(model="any", **ENDLESS)
            options = {**ENDLESS, "max_tokens": 1000, "stream_options": {"include_usage": True}}
            stream = client_of(url, "secret").chat.completions.create(model="any", stream=True, **options)
            next(stream)
            server.send_signal(signal.SIGTERM)
            assert list(stream)[-1].usage.completion_tokens == 1000
            assert server.wait(120) == 0
            assert not re.search("leaked|Failed to load|Enum subclass", server.stderr.read())
        finally:
            server.kill()


@pytest.mark.gpu
def test_embeddings_and_chat_on_a_gpu(checkpoint_of, folder_of):
    expected = SentenceTransformer(str(folder_of("embedder")), device="cpu").encode(TEXTS)
    with served_here(checkpoint_of("embedder", "--device", "cuda")) as url:
        answer = client_of(url).embeddings.create(model="any", input=TEXTS)
    np.testing.assert_allclose([item.embedding for item in answer.data], expected, atol=1e-3)
    with served_here(checkpoint_of("chat", "--device", "cuda")) as url, ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda _: ask(url, "/v1/chat/completions", {**ENDLESS, "max_tokens": 20})[1], range(4))
        assert [answer["usage"]["completion_tokens"] for answer in answers] == [20] * 4
        assert metric(url, "aitune_fallback_calls_total") == 0
