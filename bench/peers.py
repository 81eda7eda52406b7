"""A decoder on other CPU runtimes, in float32. Each maker returns a function of a latent.

A maker exports the model into ``folder``, unless an earlier run has. It imports its runtime only
when it is called.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch


class Decoder(torch.nn.Module):
    """What the exporters take: a module from a tensor to a tensor."""

    def __init__(self, vae):
        super().__init__()
        self.vae = vae

    def forward(self, z):
        return self.vae.decode(z, return_dict=False)[0]


def eager(decoder, example, folder, threads):
    return decoder


def openvino(decoder, example, folder, threads):
    sys.modules["openvino_telemetry"] = None  # It then uses a stub, and sends nothing.
    import openvino as ov

    if not (path := folder / "decoder.xml").exists():
        model = ov.convert_model(decoder, example_input=example, input=list(example.shape))
        ov.save_model(model, path, compress_to_fp16=False)
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # Or it takes bfloat16 on a CPU that has it.
        "PERFORMANCE_HINT": "LATENCY",
        "NUM_STREAMS": 1,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # Or two virtual CPUs that share a core get one thread.
        "ENABLE_CPU_PINNING": False,
    }
    compiled = ov.Core().compile_model(path, "CPU", settings)
    assert compiled.get_property("INFERENCE_NUM_THREADS") == threads
    request = compiled.create_infer_request()
    return lambda z: request.infer([z.numpy()])[0]


def onnxruntime(decoder, example, folder, threads):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    if not (path := folder / "decoder.onnx").exists():
        torch.onnx.export(
            decoder, (example,), path, input_names=["z"], opset_version=17, dynamo=False
        )
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda z: session.run(None, {"z": z.numpy()})[0]


def ncnn(decoder, example, folder, threads):
    import ncnn as runtime

    if not (folder / "decoder.ncnn.bin").exists():
        torch.jit.trace(decoder, example, check_trace=False).save(folder / "decoder.pt")
        converter = Path(find_spec("pnnx").origin).with_name("pnnx")
        shape = f"inputshape=[{','.join(map(str, example.shape))}]"
        command = converter, "decoder.pt", shape, "fp16=0"
        subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=1800)
    net = runtime.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = threads, False
    for flag in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_packed", "bf16_storage"):
        setattr(net.opt, f"use_{flag}", False)
    assert net.opt.use_winograd_convolution
    assert net.load_param(str(folder / "decoder.ncnn.param")) == 0
    assert net.load_model(str(folder / "decoder.ncnn.bin")) == 0

    def decode(z):
        with net.create_extractor() as extractor:
            extractor.input("in0", runtime.Mat(z[0].numpy()).clone())
            status, image = extractor.extract("out0")
            assert status == 0
            return np.array(image)[None]

    return decode


PEERS = {peer.__name__: peer for peer in (ncnn, openvino, onnxruntime, eager)}
