from tests.browser import site
from tests.guides.reader import INSTALL_FROM
from tests.support import tools

HAS_MODEL = """async ([model, model_id]) => {
    const webllm = await import("./node_modules/@mlc-ai/web-llm/lib/index.js");
    return webllm.hasModelInCache(model_id, {model_list: [{model, model_id}]});
}"""


def test_the_guide(reader, hub):
    site.require_programs()
    hub.add(repo := "mlc-ai/Llama-3.2-1B-Instruct-q4f16_1-MLC", site.model())
    reader.install(reader.next("pip install"))
    laptop = reader.machine("laptop")
    laptop.start(reader.next("preheat serve"))

    npm = reader.next("npm install")
    if INSTALL_FROM:
        reader.run_outside(npm.text, laptop.home)
    else:  # scripts/tools has run it
        version = npm.text.strip().rpartition("@")[2]
        assert f'"version": "{version}"' in (site.WEBLLM.parents[1] / "package.json").read_text()
        (laptop.home / "node_modules").symlink_to(tools.TOOLS / "webllm/node_modules")
    laptop.save(reader.next("index.html"))
    (second := laptop.another()).start(reader.next("http.server"))
    second.wait_for_port(8000)

    with site.launch(laptop.host) as browser:
        page = browser.new_page()
        page.set_default_timeout(120_000)
        page.goto("http://localhost:8000")
        page.wait_for_selector("button:enabled")
        assert page.evaluate("document.querySelector('progress').value") == 1
        assert page.evaluate(HAS_MODEL, [f"http://127.0.0.1:7070/{repo}", "id"])
