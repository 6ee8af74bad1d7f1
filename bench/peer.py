"""PyTorch's side of the benchmark: reads a job from each line of JSON, and writes a line for it to descriptor 3.

The Go program defines the jobs, and embeds this file and the folder pytorch. Any failure ends the process, which is
then started again for the jobs that are left.
"""

import gc
import json
import os
import sys

import torch
from pytorch import layers, models, resnet, timing, training
from pytorch.job import DEVICE, GPU, Job, Json

KINDS = {
    "call": layers.call,
    "conv": layers.convolutions,
    "batchnorm": layers.batchnorm,
    "resnet": resnet.inference,
    "network": models.network,
    "train": training.training,
}


def run(job: Job) -> Json:
    torch.backends.cudnn.benchmark = not job.words & {"reference", "prepare", "untuned"}
    torch.backends.cudnn.allow_tf32 = "reference" not in job.words
    # Every job sets this. The key of torch.compile's cache has it, and there "never set" is not the same as False.
    torch.backends.cuda.matmul.allow_tf32 = job.row["kind"] == "rates"
    if job.row["kind"] == "rates":
        return timing.rates()
    if "export" in job.words:
        return models.export(job)
    build = layers.product if "product" in job.words else KINDS[job.row["kind"]]
    # A capture in inference mode would leave the generator's state unusable to later ones.
    plain = not job.row["backward"] and not job.words & {"graph", "compiled"}
    with torch.inference_mode(plain), torch.set_grad_enabled(job.row["backward"]):
        return timing.measure(job, build(job))


def environment() -> Json:
    if not GPU:
        return {"torch": torch.__version__, "threads": torch.get_num_threads()}
    version = torch.backends.cudnn.version() or 0
    with open("/proc/self/maps") as maps:
        folders = [os.path.dirname(line.split(maxsplit=5)[5]) for line in maps if "/libcudnn.so" in line]
    return {
        "torch": torch.__version__,
        "gpu": torch.cuda.get_device_name(),
        "cudnn": f"{version // 10000}.{version // 100 % 100}.{version % 100}",
        "folder": folders[0] if folders else "",
    }


def main() -> None:
    if GPU and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU. To measure the CPU, give -device cpu -threads N.")
    if GPU:
        torch.cuda.set_device(DEVICE.index or 0)
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        torch.backends.cudnn.benchmark_limit = 0  # it times all of cuDNN's engines, and not only the first ten
    with open(3, "w") as results:
        for spec in map(json.loads, sys.stdin):
            print(json.dumps(run(Job(spec)) | environment(), allow_nan=False), file=results, flush=True)
            if "compiled" in spec["variant"]:
                torch.compiler.reset()
            gc.collect()
            gc.freeze()  # or every later job would search all of the compiler's objects
            if GPU:
                torch._C._cuda_clearCublasWorkspaces()
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
