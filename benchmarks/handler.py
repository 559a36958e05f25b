"""The baseline: transformers' generate() behind HTTP, one request at a time, as a hand-written handler runs it.

    handler.py MODEL DTYPE [ADAPTER...]

With adapters, the base is NF4 from bitsandbytes, and PEFT switches between them. It sends each reply in one piece,
which spares it the cost of streaming.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if adapters and model.active_adapter != body["model"]:
            model.set_adapter(body["model"])
        prompt = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, return_tensors="pt")
        with torch.inference_mode():
            output = model.generate(
                **prompt,
                max_new_tokens=body["max_tokens"],
                min_new_tokens=body["min_tokens"],
                do_sample=True,
                temperature=body["temperature"],
                top_p=body["top_p"],
            )
        new = output[0, prompt["input_ids"].shape[1] :]
        usage = {"prompt_tokens": prompt["input_ids"].shape[1], "completion_tokens": len(new)}
        reply = {"choices": [{"delta": {"content": tokenizer.decode(new)}, "finish_reason": "length"}], "usage": usage}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n".encode())


class Server(HTTPServer):
    request_queue_size = 128


name, dtype, adapters = sys.argv[1], getattr(torch, sys.argv[2]), [Path(path) for path in sys.argv[3:]]
nf4 = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
)
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(
    name, dtype=dtype, quantization_config=nf4 if adapters else None, device_map="cpu"
)
if adapters:
    model = PeftModel.from_pretrained(model, adapters[0], adapters[0].name)
    for adapter in adapters[1:]:
        model.load_adapter(adapter, adapter.name)
model.eval()

with Server(("127.0.0.1", 0), Handler) as server:
    print(f"Serving at http://127.0.0.1:{server.server_port}/v1", flush=True)
    server.serve_forever()
