"""Decodes clips as their latent frames arrive, with one stream for each URL.

POST the next latent frames as safetensors, and their pixels come back. DELETE ends the clip.
"""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from diffusers import AutoencoderKLWan
from safetensors import SafetensorError
from safetensors.torch import load, save

import fxvae

device = "cuda" if torch.cuda.is_available() else "cpu"
vae = AutoencoderKLWan.from_pretrained("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", subfolder="vae")
handle = fxvae.parallelize(vae.to(device), devices="all" if device == "cuda" else ["cpu"] * 2)
streams, lock = {}, threading.Lock()


class Clips(BaseHTTPRequestHandler):
    timeout = 60

    def do_POST(self):
        try:
            z = load(self.rfile.read(int(self.headers["Content-Length"])))["latents"]
            with lock:
                stream = streams[self.path] = streams.get(self.path) or handle.stream()
            frames = stream.decode(z.to(device)).sample
        except (fxvae.InputError, KeyError, SafetensorError) as error:
            self.send_error(400, explain=str(error))
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(save({"frames": frames.cpu().contiguous()}))

    def do_DELETE(self):
        if stream := streams.pop(self.path, None):
            stream.close()
        self.send_response(204)
        self.end_headers()


ThreadingHTTPServer(("127.0.0.1", 8000), Clips).serve_forever()
