"""Models with random weights, in the forms that each library expects."""

import json
import string

import numpy as np
import onnx

SPECIAL_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [*SPECIAL_WORDS, "a", "the", "cat", "dog", "sat", "ran", "on", "mat", "far", "away"]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}


def exported(model, folder, task):
    from optimum.exporters.onnx import onnx_export_from_model

    onnx_export_from_model(model.eval(), folder, task=task, do_validation=False)


def bert(folder):
    import transformers

    folder.mkdir()
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    transformers.BertTokenizerFast(str(folder / "vocab.txt"), model_max_length=64).save_pretrained(folder)
    config = transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.2, **SIZES)
    exported(transformers.BertModel(config), folder, "feature-extraction")


def llama(folder):
    import transformers

    config = transformers.LlamaConfig(vocab_size=64, num_key_value_heads=1, initializer_range=0.2, **SIZES)
    exported(transformers.LlamaForCausalLM(config), folder, "text-generation-with-past")


def whisper(folder):
    import transformers

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(64, d_model=32, init_std=0.2, begin_suppress_tokens=None, **sizes, **tokens)
    exported(transformers.WhisperForConditionalGeneration(config), folder, "automatic-speech-recognition-with-past")


def save(path, text, **shapes):
    model, rng = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}'), np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


def faces(folder):
    """A detector with SCRFD's nine outputs, for two anchors at each of three strides, and a recogniser."""
    heads = [(f"{kind}{s}", s, n) for kind, n in (("score", 1), ("box", 4), ("points", 10)) for s in (8, 16, 32)]
    finishes = {1: "Sigmoid", 4: "Exp", 10: "Identity"}
    body = "".join(
        f"""{name}_map = Conv <strides = [{s}, {s}]> (image, {name}_w)
        {name}_last = Transpose <perm = [0, 2, 3, 1]> ({name}_map)
        {name}_shape = Constant <value_ints = [-1, {n}]> ()
        {name}_rows = Reshape({name}_last, {name}_shape)
        {name} = {finishes[n]}({name}_rows) """
        for name, s, n in heads
    )
    outputs = ", ".join(f"float[?, {n}] {name}" for name, _, n in heads)
    weights = {f"{name}_w": (2 * n, 3, s, s) for name, s, n in heads}
    save(folder / "models/tiny/detect.onnx", f"g (float[1, 3, h, w] image) => ({outputs}) {{ {body} }}", **weights)
    recogniser = """g (float[n, 3, 112, 112] face) => (float[n, 16] embedding) {
        patches = Conv <strides = [16, 16]> (face, stem)  flat = Flatten(patches)
        embedding = Gemm <transB = 1> (flat, head) }"""
    save(folder / "models/tiny/recognise.onnx", recogniser, stem=(4, 3, 16, 16), head=(16, 196))


def kokoro(folder):
    text = """g (int64[1, n] tokens, float[1, 256] style, float[1] speed) => (float[samples] audio) {
        sounds = Gather(table, tokens)  styled = Add(sounds, style)  paced = Div(styled, speed)  waves = Sin(paced)
        flat = Constant <value_ints = [-1]> ()  audio = Reshape(waves, flat) }"""
    save(folder / "model.onnx", text, table=(178, 256))
    np.savez(folder / "voices.npz", plain=np.random.default_rng(0).standard_normal((510, 1, 256), np.float32))


def piper(folder):
    text = """g (int64[b, n] input, int64[b] input_lengths, float[3] scales) => (float[b, 1, 1, samples] output) {
        sounds = Gather(table, input)  loudness = ReduceSum(scales)  scaled = Mul(sounds, loudness)  waves = Sin(scaled)
        shape = Constant <value_ints = [1, 1, 1, -1]> ()  output = Reshape(waves, shape) }"""
    save(folder / "voice.onnx", text, table=(32, 64))
    ids = {symbol: [index] for index, symbol in enumerate("_^$ " + string.ascii_lowercase)}
    config = {"num_symbols": 32, "num_speakers": 1, "audio": {"sample_rate": 16000}, "espeak": {"voice": "en-us"}}
    (folder / "voice.onnx.json").write_text(json.dumps({**config, "phoneme_type": "text", "phoneme_id_map": ids}))


def make_all(folder):
    import torch

    torch.manual_seed(0)
    for make in (bert, llama, whisper, faces, kokoro, piper):
        make(folder / make.__name__)
