import numpy as np
import pytest

import aitune.torch as ait
from support import served, tuned


def tone(hertz, seconds):
    return np.sin(2 * np.pi * hertz * np.arange(16000 * seconds, dtype=np.float32) / 16000)


@pytest.mark.slow
def test_whisper_through_a_pipeline_with_beams_timestamps_and_long_audio():
    from transformers import pipeline

    pipe = pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")

    def transcribe(sounds, **options):
        options = {"max_new_tokens": 4, "language": "en", **options}
        return [pipe(np.asarray(sound), return_timestamps=True, generate_kwargs=dict(options)) for sound in sounds]

    def unseen():
        """The first with the pipeline's own five beams."""
        return transcribe([tone(900, 2)]), transcribe([tone(700, 37)], num_beams=1)

    expected, samples = unseen(), [tone(220, 1), tone(300, 31)]
    tuned(pipe, samples, inference_function=lambda sounds: transcribe(sounds, num_beams=1), batch_sizes=[1])
    assert unseen() == expected
    assert served(pipe)[0] >= 6 and ait.stats(pipe)["reasons"] == {}
