"""A tiny Llama with seeded weights, as each exporter spells it.

Run this file, with torch and transformers installed, to record the tokens that transformers writes with those weights.
"""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WORDS, WIDTH, WIDE, HEADS, GROUPS, DEPTH, LAYERS, CONTEXT = 300, 48, 40, 6, 2, 16, 2, 160
STYLES = ("genai", "optimum", "merged", "standard")
RECORD = Path(__file__).with_name("transformers_tokens.json")
PROMPTS = {"short": [7, 250, 3], "long": np.random.RandomState(1).randint(WORDS, size=70).tolist()}
FREQUENCIES = 1e4 ** -(np.arange(0, DEPTH, 2, dtype=np.float32) / DEPTH)
SHAPES = {
    "input_layernorm": (WIDTH,),
    "self_attn.q_proj": (HEADS * DEPTH, WIDTH),
    "self_attn.k_proj": (GROUPS * DEPTH, WIDTH),
    "self_attn.v_proj": (GROUPS * DEPTH, WIDTH),
    "self_attn.o_proj": (WIDTH, HEADS * DEPTH),
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (WIDE, WIDTH),
    "mlp.up_proj": (WIDE, WIDTH),
    "mlp.down_proj": (WIDTH, WIDE),
}


def weights():
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in SHAPES.items()}
    shapes |= {"model.embed_tokens": (WORDS, WIDTH), "model.norm": (WIDTH,), "lm_head": (WORDS, WIDTH)}
    rng = np.random.RandomState(0)
    return {name: np.float32(rng.standard_normal(shape) / 4 + (len(shape) == 1)) for name, shape in shapes.items()}


class Llama:
    """A node is named after its op, behind the layer that it is in."""

    def __init__(self, style, prefix="", cached=True):
        self.style, self.prefix, self.cached, self.angles, self.mask = style, prefix, cached, None, None
        self.nodes, self.constants, self.weights, self.layer = [], [], weights(), "model"
        x = self.node("Gather", self.weights["model.embed_tokens"], "input_ids")
        attention = {"genai": self.grouped, "standard": self.standard}.get(style, self.spelled_out)
        for layer in range(LAYERS):
            self.layer = f"model.layers.{layer}"
            normed = self.norm(x, ".input_layernorm")
            q, k, v = (self.linear(normed, f".self_attn.{name}_proj") for name in "qkv")
            pasts = [f"past_key_values.{layer}.{side}" for side in ("key", "value")]
            y = attention(q, k, v, pasts, [prefix + name.replace("past_key_values", "present") for name in pasts])
            x = self.node("Add", x, self.linear(y, ".self_attn.o_proj"))
            normed = self.norm(x, ".post_attention_layernorm")
            gate, up = self.linear(normed, ".mlp.gate_proj"), self.linear(normed, ".mlp.up_proj")
            gated = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
            x = self.node("Add", x, self.linear(gated, ".mlp.down_proj"))
        self.layer = "model"
        self.node("MatMul", self.norm(x, ".norm"), self.weights["lm_head"].T, outputs=[f"{prefix}logits"])

    def node(self, kind, *inputs, outputs=(), **attributes):
        domain, _, kind = kind.rpartition(".")
        name = f"{self.prefix}{self.layer}/{kind}_{len(self.nodes)}"
        outputs = [output or name for output in outputs or [""]]
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, inputs, outputs, name, domain=domain, **attributes))
        return outputs[0]

    def constant(self, data):
        array = np.float32(data) if isinstance(data, float) else np.asarray(data)
        self.constants.append(numpy_helper.from_array(array, f"{self.prefix}constant{len(self.constants)}"))
        return self.constants[-1].name

    def linear(self, x, name):
        return self.node("MatMul", x, self.weights[self.layer + name].T)

    def norm(self, x, name):
        gain = self.weights[self.layer + name]
        if self.style in ("genai", "standard"):
            kind = "RMSNormalization" if self.style == "standard" else "SimplifiedLayerNormalization"
            return self.node(kind, x, gain, epsilon=1e-5)
        size = self.node("Sqrt", self.node("Add", self.node("ReduceMean", self.node("Pow", x, 2.0), [-1]), 1e-5))
        return self.node("Mul", gain, self.node("Mul", x, self.node("Div", 1.0, size)))

    def tables(self):
        return [f(np.outer(np.arange(CONTEXT, dtype=np.float32), FREQUENCIES)) for f in (np.cos, np.sin)]

    def size(self, x, axis):
        return self.node("Gather", self.node("Shape", x), axis)

    def grouped(self, q, k, v, pasts, presents):
        last = self.node("Sub", self.node("ReduceSum", "attention_mask", [1], keepdims=0), 1)
        lengths = [self.node("Cast", x, to=TensorProto.INT32) for x in (last, self.size("attention_mask", 1))]
        attributes = {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1, "outputs": ["", *presents]}
        return self.node("com.microsoft.GroupQueryAttention", q, k, v, *pasts, *lengths, *self.tables(), **attributes)

    def standard(self, q, k, v, pasts, presents):
        q, k = (
            self.node("RotaryEmbedding", x, *self.tables(), "position_ids", num_heads=count)
            for x, count in ((q, HEADS), (k, GROUPS))
        )
        attributes = {"q_num_heads": HEADS, "kv_num_heads": GROUPS, "is_causal": 1, "outputs": ["", *presents]}
        return self.node("Attention", q, k, v, "", *pasts, **attributes)

    def spelled_out(self, q, k, v, pasts, presents):
        node = self.node
        q, k, v = (node("Transpose", node("Reshape", x, [0, 0, -1, DEPTH]), perm=(0, 2, 1, 3)) for x in (q, k, v))
        if not self.angles:
            turns = node(
                "Mul", node("Unsqueeze", node("Cast", "position_ids", to=TensorProto.FLOAT), [1, 3]), FREQUENCIES
            )
            self.angles = [node(name, node("Concat", turns, turns, axis=-1)) for name in ("Cos", "Sin")]
        cos, sin = self.angles

        def turned(x):
            lower, upper = (node("Slice", x, [start], [start + DEPTH // 2], [3]) for start in (0, DEPTH // 2))
            return node(
                "Add", node("Mul", x, cos), node("Mul", node("Concat", node("Neg", upper), lower, axis=-1), sin)
            )

        def repeated(new, past, present):
            rows = node("Concat", *[past] * self.cached, new, axis=-2, outputs=[present])
            spread = node("Expand", node("Unsqueeze", rows, [2]), [1, 1, HEADS // GROUPS, 1, 1])
            return node("Reshape", spread, [0, HEADS, -1, DEPTH])

        k, v = map(repeated, (turned(k), v), pasts, presents)
        scores = node("Mul", node("MatMul", turned(q), node("Transpose", k, perm=(0, 1, 3, 2))), DEPTH**-0.5)
        self.mask = self.mask or self.mask_of(q, k)
        mixed = node("MatMul", node("Softmax", node("Add", scores, self.mask), axis=-1), v)
        return node("Reshape", node("Transpose", mixed, perm=(0, 2, 1, 3)), [0, 0, -1])

    def mask_of(self, q, k):
        node, total = self.node, self.size(k, 2)
        seen = node("Unsqueeze", node("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2])
        if not (self.style == "merged" and self.cached):  # which is traced on one token
            queries = node("Range", node("Sub", total, self.size(q, 2)), total, 1)
            seen = node("And", seen, node("LessOrEqual", node("Range", 0, total, 1), node("Unsqueeze", queries, [1])))
        return node("Where", seen, 0.0, -3e38)

    def graph(self, inputs=()):
        outputs = [
            port(f"{self.prefix}logits", "batch", "new", WORDS),
            *caches(f"{self.prefix}present", "all", self.style),
        ]
        return helper.make_graph(self.nodes, "llama", inputs, outputs, self.constants)


def port(name, *shape, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def caches(name, length, style):
    depth = "kv_cache_dim" if style == "genai" else DEPTH
    return [
        port(f"{name}.{i}.{side}", "batch", GROUPS, length, depth) for i in range(LAYERS) for side in ("key", "value")
    ]


def model(style):
    lengths = {"input_ids": "new", "attention_mask": "all", "position_ids": "new"}
    unused = {"genai": "position_ids", "standard": "attention_mask"}.get(style)
    inputs = [port(name, "batch", n, kind=TensorProto.INT64) for name, n in lengths.items() if name != unused]
    inputs += caches("past_key_values", "past", style)
    graph = Llama(style).graph(inputs)
    if style == "merged":
        branches = {f"{name}_branch": Llama(style, f"{name}/", name == "then").graph() for name in ("then", "else")}
        choice = helper.make_node("If", ["use_cache_branch"], [output.name for output in graph.output], **branches)
        graph = helper.make_graph(
            [choice], "llama", [*inputs, port("use_cache_branch", 1, kind=TensorProto.BOOL)], graph.output
        )
    opsets = [helper.make_opsetid("", 23 if style == "standard" else 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def save(folder, style, **config):
    """With a tokenizer that has a token for each byte, and special ones from 256 up."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model(style), folder / ("decoder_model_merged.onnx" if style == "merged" else "model.onnx"))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT, **config}))
    tokenizer = Tokenizer(
        models.BPE({letter: i for i, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<{number}>" for number in range(256, WORDS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def recorded(name):
    return json.loads(RECORD.read_text())[name]


if __name__ == "__main__":
    import torch
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDE, "num_hidden_layers": LAYERS, "head_dim": DEPTH}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": GROUPS}
    config = transformers.LlamaConfig(vocab_size=WORDS, rms_norm_eps=1e-5, eos_token_id=None, **sizes, **heads)
    llama = transformers.LlamaForCausalLM(config).double().eval()
    llama.load_state_dict({f"{name}.weight": torch.from_numpy(array) for name, array in weights().items()})
    record = {}
    for name, prompt in PROMPTS.items():
        written = llama.generate(
            torch.tensor([prompt]), max_new_tokens=40, output_logits=True, return_dict_in_generate=True
        )
        best = torch.cat(written.logits).topk(2).values
        assert (best[:, 0] - best[:, 1]).min() > 1e-3, "rounding could change a token"
        record[name] = written.sequences[0, len(prompt) :].tolist()
    RECORD.write_text(json.dumps(record) + "\n")
