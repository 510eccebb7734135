"""Times each format beside llama.cpp, on all cores: a prompt of 128 tokens, then 64 more, at the best of five runs."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy
import text

PROMPT_LENGTH, GENERATED_COUNT, RUN_COUNT = 128, 64, 5


def read_bf16_tensors(path: Path) -> dict[str, numpy.ndarray]:
    contents = path.read_bytes()
    data_start = 8 + int.from_bytes(contents[:8], "little")
    header, data = json.loads(contents[8:data_start]), memoryview(contents)[data_start:]
    return {
        name: (numpy.frombuffer(data[slice(*entry["data_offsets"])], "<u2").astype("<u4") << 16)
        .view("<f4")
        .reshape(entry["shape"])
        for name, entry in header.items()
        if name != "__metadata__"
    }


def write_gguf(path: Path, tensors: dict[str, numpy.ndarray], weight_format: str) -> None:
    """The file is only for timing: it has no tokenizer, and the rows of q and k are not in llama.cpp's order."""
    config = json.loads(Path(text.get_model_file("config.json")).read_text(encoding="utf-8"))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in tensors.items():
        dtype = gguf.GGMLQuantizationType[weight_format.upper() if tensor.ndim == 2 else "F32"]
        writer.add_tensor(gguf_names.get_name(name, [".weight"]), gguf.quantize(tensor, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure_decode_rate(context: object, batch_size: int, batch_count: int) -> float:
    batch = llama_cpp.llama_batch_get_one(tokens := (ctypes.c_int32 * batch_size)(*range(batch_size)), len(tokens))
    start = time.perf_counter()
    for _ in range(batch_count):
        if llama_cpp.llama_decode(context, batch) != 0:
            sys.exit("llama_decode failed")
    llama_cpp.llama_synchronize(context)
    return batch_size * batch_count / (time.perf_counter() - start)


def measure_llama_cpp(path: Path) -> str:
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    parameters = llama_cpp.llama_context_default_params()
    parameters.n_threads = parameters.n_threads_batch = len(os.sched_getaffinity(0))
    context, prompt_rate, generation_rate = llama_cpp.llama_init_from_model(model, parameters), 0.0, 0.0
    for _ in range(RUN_COUNT):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        prompt_rate = max(prompt_rate, measure_decode_rate(context, PROMPT_LENGTH, 1))
        generation_rate = max(generation_rate, measure_decode_rate(context, 1, GENERATED_COUNT))
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return f"prompt {prompt_rate:.0f} tokens/s, generation {generation_rate:.1f} tokens/s"


def measure_tdsl(weight_format: str) -> str:
    command, prompt = (
        [f"./llama-{weight_format}", "bench", str(GENERATED_COUNT)],
        " ".join(map(str, range(PROMPT_LENGTH))),
    )
    return subprocess.run(command, input=prompt, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def main() -> None:
    tensors = read_bf16_tensors(Path(sys.argv[1]))
    llama_cpp._logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    for weight_format in sys.argv[2:] or ("bf16", "q8_0", "q4_0"):
        with tempfile.TemporaryDirectory() as directory:
            write_gguf(Path(directory, "model.gguf"), tensors, weight_format)
            print(f"{weight_format} tdsl:      {measure_tdsl(weight_format)}", flush=True)
            print(f"{weight_format} llama.cpp: {measure_llama_cpp(Path(directory, 'model.gguf'))}", flush=True)


if __name__ == "__main__":
    main()
