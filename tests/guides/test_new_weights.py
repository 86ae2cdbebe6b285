import re


def versions_in(printed):
    return re.findall(r"^preheat://\S+ [\d.]+$", printed, re.MULTILINE)


def test_the_guide(reader):
    reader.install(reader.next("pip install"))
    weights, worker, trainer = map(reader.machine, ("weights", "worker", "trainer"))
    tokens = weights.run(reader.next("openssl")).split()
    reader.own_words |= zip(("READ-TOKEN", "WRITE-TOKEN"), tokens, strict=True)
    weights.start(reader.next("preheat serve"))

    worker.save(reader.next("# worker.py"))
    worker.start(reader.next("python worker.py"))
    trainer.save(reader.next("# train.py"))
    lines = versions_in(trainer.run(reader.next("python train.py")))
    assert len({line.split()[1] for line in lines}) == 3
    worker.wait_for(lambda: worker.printed.endswith(lines[-1] + "\n"))

    assert "step3" in trainer.run(reader.next("--remote"))
    worker.wait_for(lambda: worker.printed.endswith(lines[0] + "\n"))
    assert set(versions_in(worker.printed)) <= set(lines)
