"""Each library as its users call it. `python uses.py ENGINE FOLDER` runs them all, and pickles what they give.

Silero and RapidOCR run the models that their packages hold.
"""

import pickle
import sys
import traceback
from functools import partial
from pathlib import Path

import numpy as np

TEXTS = ["the cat sat on the mat", "a dog ran", "far far away a cat ran on the dog"]


def optimum_features(folder, use_io_binding):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    tokenize = partial(AutoTokenizer.from_pretrained(folder / "bert"), padding=True, return_tensors="pt")
    model = ORTModelForFeatureExtraction.from_pretrained(folder / "bert", use_io_binding=use_io_binding)
    return [model(**tokenize(texts)).last_hidden_state for texts in (TEXTS, TEXTS[:2])]


def generated(model, *inputs, **named):
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(*inputs, do_sample=False, **settings, **named)
    return [result["sequences"], *result["logits"]]


def optimum_causal_lm(folder, use_io_binding):
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM

    model = ORTModelForCausalLM.from_pretrained(folder / "llama", use_io_binding=use_io_binding)
    tokens = torch.tensor([[5, 9, 11, 40, 7], [0, 0, 0, 33, 21]])
    return generated(model, tokens, attention_mask=(tokens > 0).long(), pad_token_id=0)


def optimum_whisper(folder, use_io_binding):
    import torch
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq

    model = ORTModelForSpeechSeq2Seq.from_pretrained(folder / "whisper", use_io_binding=use_io_binding)
    return generated(model, torch.from_numpy(np.random.default_rng(0).standard_normal((2, 80, 3000), np.float32)))


def sentence_transformers(folder):
    from sentence_transformers import SentenceTransformer

    return [SentenceTransformer(str(folder / "bert"), backend="onnx").encode(TEXTS, batch_size=2)]


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model("tiny/bert", PoolingType.MEAN, True, ModelSource(hf="tiny/bert"), 32, "model.onnx")
    model = TextEmbedding("tiny/bert", str(folder / "cache"), specific_model_path=str(folder / "bert"))
    return list(model.embed(TEXTS))


def insightface(folder):
    from insightface.app import FaceAnalysis

    analysis = FaceAnalysis("tiny", str(folder / "faces"), providers=["CPUExecutionProvider"])
    analysis.prepare(ctx_id=-1, det_size=(64, 64))
    photo, results = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), []
    for face in analysis.get(photo, max_num=2):
        results += [face.bbox, face.kps, face.det_score]
        face.kps = face.kps.round()  # the crop is made of bytes, so the points' last bits would change some of them
        results.append(analysis.models["recognition"].get(photo, face))
    return results


def kokoro(folder):
    import onnxruntime
    from kokoro_onnx import Kokoro

    model, voices = str(folder / "kokoro/model.onnx"), str(folder / "kokoro/voices.npz")
    speakers = Kokoro(model, voices), Kokoro.from_session(onnxruntime.InferenceSession(model), voices)
    return [speaker.create("hello there", "plain", 1.25, trim=False)[0] for speaker in speakers]


def piper(folder):
    from piper import PiperVoice

    return [chunk.audio_float_array for chunk in PiperVoice.load(folder / "piper/voice.onnx").synthesize("hello there")]


def silero(folder):
    import torch
    from silero_vad import load_silero_vad

    time = torch.arange(8 * 512) / 16000
    hum = sum(torch.sin(2 * torch.pi * 140 * overtone * time) / overtone for overtone in range(1, 12)) * time
    return [load_silero_vad(onnx=True).audio_forward(hum, 16000)]


def rapidocr(folder):
    import cv2
    from rapidocr import RapidOCR

    page = np.full((64, 256, 3), 255, np.uint8)
    cv2.putText(page, "Hello 42", (12, 44), cv2.FONT_HERSHEY_SIMPLEX, 1.3, (0, 0, 0), 2)
    found = RapidOCR(params={"Det.limit_side_len": 64})(page)
    return [np.frombuffer(" ".join(found.txts).encode(), np.uint8), found.boxes, found.scores]


USES = {
    **{
        use.__name__ + "_bound" * bound: partial(use, use_io_binding=bound)
        for use in (optimum_features, optimum_causal_lm, optimum_whisper)
        for bound in (False, True)
    },
    **{use.__name__: use for use in (sentence_transformers, fastembed, insightface, kokoro, piper, silero, rapidocr)},
}


def count_runs():
    """A list that grows with each run of a dualnet network."""
    import dualnet

    runs, run = [], dualnet.Network._run
    dualnet.Network._run = lambda *arguments: (runs.append(None), run(*arguments))[1]
    return runs


def main(engine, folder, *names):
    folder, outcomes, runs = Path(folder), {}, count_runs()
    if engine == "dualnet":
        import dualnet.session

        dualnet.session.install()
    for name in names or USES:
        runs.clear()
        try:
            outcomes[name] = [np.asarray(result) for result in USES[name](folder)], len(runs)
        except Exception:
            outcomes[name] = traceback.format_exc()
    (folder / f"{engine}.pickle").write_bytes(pickle.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
