from tests.support import models


def test_the_guide(reader, hub, smol, tmp_path):
    reader.own_words["/media/usb"] = usb = tmp_path / "usb"
    reader.install(reader.next("pip wheel"))
    reader.machine("outside").run(reader.next("preheat export"))
    hub.down()

    reader.install(reader.next("--no-index"))
    cache, client = reader.machine("cache"), reader.machine("client")
    bring_in = reader.next("preheat import")
    weights, whole = usb / "smol/model.safetensors", smol["model.safetensors"]
    weights.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert "model.safetensors" in cache.run(f"! (\n{bring_in.text}) || exit 1")
    weights.write_bytes(whole)
    cache.run(bring_in)
    usb.rename(tmp_path / "taken-out")

    cache.start(reader.next("preheat serve"))
    reader.own_words["YOUR-TOKEN"] = cache.printed.split()[0]
    client.run(reader.next("hf download"))
    assert smol.items() <= models.read(client.home / "smol").items()
