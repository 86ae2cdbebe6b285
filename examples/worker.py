"""A worker that embeds text with any of several models, in less memory than they take together.

    python examples/worker.py --max-size 1GB hf://HuggingFaceTB/SmolLM2-135M-Instruct \\
        hf://openai-community/gpt2 hf://google-t5/t5-small
    curl 'localhost:8000/embed?model=hf://openai-community/gpt2&text=hello'
    curl localhost:8000/metrics

It needs the extra `server`. The "model" is kept tiny so that the pool is what you read: it takes
the mean of the embedding rows of the text's bytes. Put your own forward pass in `embed`.
"""

import argparse
import asyncio

import numpy as np
from aiohttp import web
from prometheus_client import REGISTRY, generate_latest

import preheat


def embed(tensors, text):
    table = max((tensor for tensor in tensors.values() if tensor.ndim == 2), key=len)
    return table[list(text.encode())].astype(np.float32).mean(axis=0).tolist()


def make_app(pool, models):
    async def handle_embed(request):
        model, text = request.query.get("model"), request.query.get("text")
        if model not in models or not text:  # a caller must not choose what this machine reads
            raise web.HTTPBadRequest(text=f"Give text=, and model= one of: {', '.join(models)}\n")
        try:
            async with pool.use(model) as tensors:
                return web.json_response(await asyncio.to_thread(embed, tensors, text))
        except preheat.Error as error:
            raise web.HTTPServiceUnavailable(text=f"{error}\n") from None

    async def handle_metrics(request):
        return web.Response(body=generate_latest(), content_type="text/plain")

    app = web.Application()
    app.add_routes([web.get("/embed", handle_embed), web.get("/metrics", handle_metrics)])
    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+", metavar="SOURCE", help="the models to serve")
    parser.add_argument("--max-size", default="2GB", help="the memory for weights")
    parser.add_argument("--plan", help="a plan to make resident before the first request")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()

    pool = preheat.Pool(arguments.max_size, framework="numpy")
    REGISTRY.register(pool)
    pool.preload(arguments.plan or arguments.models[0]).wait()
    web.run_app(make_app(pool, arguments.models), host="127.0.0.1", port=arguments.port)


if __name__ == "__main__":
    main()
