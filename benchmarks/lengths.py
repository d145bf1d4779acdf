"""What a new input length costs, beside the same length when it is repeated, and the memory that many lengths take.

On the CPU this times Piper's published voice `en_US-ljspeech-medium`, with ONNX Runtime beside it. On a GPU it times
BERT in fp16.
"""

import argparse
import os
import random
import resource
import statistics
import tempfile
import time

import numpy as np

import shoal


def piper_path():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def piper_feeds(length):
    """Without noise, so that both runtimes give the same sound."""
    phonemes = np.random.default_rng(length).integers(1, 100, (1, length))
    return {"input": phonemes, "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], np.float32)}


def bert_feeds(length):
    import cupy

    return {"x": cupy.asarray(np.random.default_rng(length).integers(1, 1000, (1, length)))}


def seconds(run, feeds):
    start = time.perf_counter()
    run(feeds)
    return time.perf_counter() - start


def compare(name, run, feeds, lengths, count):
    """Warms up on ``count`` of ``lengths``, the longest among them, and times as many others, new and repeated."""
    order = random.Random(0).sample(lengths[:-1], 2 * count)
    for length in [lengths[-1], *order[:count]]:
        run(feeds(length))
    timed = list(map(feeds, order[count:]))
    first = [seconds(run, given) for given in timed]
    repeated = [statistics.median(seconds(run, given) for _ in range(7)) for given in timed]
    new, known = (1e3 * statistics.mean(times) for times in (first, repeated))
    print(f"{name}: {new:.2f} ms at a new length, {known:.2f} ms repeated, {new / known:.2f}x", flush=True)


def used_memory(device):
    found = f"a peak of {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB"
    if device == "cuda":
        import cupy

        free, total = cupy.cuda.runtime.memGetInfo()
        found += f", and {(total - free) >> 20} MiB on the GPU"
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--timed", type=int, default=20, help="how many lengths to time")
    parser.add_argument("--calls", type=int, default=1000, help="how many lengths to watch the memory for")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.device == "cpu":
            program, feeds, lengths = shoal.compile(piper_path(), devices="cpu"), piper_feeds, range(20, 120)
        else:
            import networks

            path = networks.export(networks.module("masked_bert"), "masked_bert", folder)
            program, feeds, lengths = shoal.compile(path, devices="cuda", precision="fp16"), bert_feeds, range(8, 512)
    with program:
        compare("Shoal", program.run, feeds, lengths, options.timed)
        # Piper draws the length of its sound from the phonemes, so those differ too.
        for call, length in enumerate(random.Random(1).choices(lengths, k=options.calls), 1):
            program.run({name: value + call % 7 * (name == "input") for name, value in feeds(length).items()})
            if call % max(options.calls // 5, 1) == 0:
                print(f"  after {call} calls: {used_memory(options.device)}", flush=True)
    if options.device == "cpu":
        from cpu import session_for

        session = session_for(piper_path(), int(os.environ.get("OMP_NUM_THREADS", 0)))
        compare("ONNX Runtime", lambda given: session.run(None, given), feeds, lengths, options.timed)


if __name__ == "__main__":
    main()
