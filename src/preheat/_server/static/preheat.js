// Fills WebLLM's own cache with checked files. The manual is docs/reference/browser.md.
//
// WebLLM takes a model as present once its index and its shards are, and checks none of them. So a
// file is stored only after its check, and the index goes first out and last in. The update of a
// whole model is gathered in STAGED, and takes the old version's place once all of it is there.

const INDEXES = ["tensor-cache.json", "ndarray-cache.json"]; // before 0.2.80, the second
const CONFIGS = ["mlc-chat-config.json", "mlc-model-manifest.json"];
const EXTRAS = [...CONFIGS, "tokenizer.json", "tokenizer.model"];
const MODEL = "webllm/model";
const CONFIG = "webllm/config";
const LIBRARY = "webllm/wasm";
const PARTS = "preheat/parts";
const STAGED = "preheat/staged";
const MARK = "X-Preheat-Checked"; // on the entry itself, so one that WebLLM stored never has it

const DEFAULTS = {
  concurrency: 6, // all that a browser opens to one HTTP/1.1 host
  retries: 8, // with the pauses below, an outage of about half a minute
  timeout: 60_000, // a cold server is silent for as long as its origin is
};
const GLANCE = { retries: 0, timeout: 5000 }; // for a server that we can do without
const BAD_COPIES = 3; // a file that is wrong this often is wrong at its source
const CHECKPOINT = 2000; // ms: a closed tab loses this much, and a fast link writes nothing twice
const pauseAfter = (failures) => Math.min(250 * 2 ** failures, 8000) * (0.5 + Math.random());

export class PreheatError extends Error {
  name = "PreheatError";

  constructor(code, message, cause) {
    super(message, { cause });
    this.code = code;
  }
}

/** Fetch what the cache lacks of a model, and replace what is stale or damaged. */
export async function preload(model, options = {}) {
  return change(model, options, async (job) => {
    await swap(job);
    const [held] = await survey(job.store, job.url);
    const willDo = held?.complete && !job.verify;
    let plan;
    try {
      plan = await planFromServer(willDo ? { ...job, ...GLANCE } : job);
    } catch (error) {
      if (error.code !== "network" || !willDo) throw error;
      console.warn(`Using the cached ${job.url}. ${error.message}`);
      return { url: job.url, size: held.size, fetched: 0, missing: [], unchecked: held.files };
    }
    return fill(job, plan, download);
  });
}

/** Take a model from `File`s, such as an `<input type="file">` gives. */
export async function addFiles(model, files, options = {}) {
  const picked = [...(files ?? [])];
  if (!picked.length || !picked.every((file) => file instanceof File)) {
    throw new PreheatError("usage", "Give addFiles the files that were picked: input.files.");
  }
  const pick = (name) => {
    const [file, other] = picked.filter((candidate) => candidate.name === name);
    if (other) throw new PreheatError("usage", `Two files are named ${name}. Pick one model's.`);
    return file;
  };
  return change(model, options, async (job) => {
    await swap(job);
    const plan = await planFromServer({ ...job, ...GLANCE }).catch((error) => {
      if (!["network", "not-found", "denied"].includes(error.code)) throw error;
      return planFromFiles(pick, error);
    });
    const given = plan.files.filter((file) => pick(file.name));
    if (!given.length) {
      throw new PreheatError("usage", `None of the picked files is a part of ${job.url}.`);
    }
    // All are checked before the cache is touched, so that a wrong folder costs nothing.
    await inParallel(job, given, async (_, file) => {
      const copy = pick(file.name);
      if (copy.size === file.size && (await passes(file, await bytesOf(copy)))) return;
      const cause = "It is damaged, or belongs to another model or version. Copy it again.";
      throw new PreheatError("corrupt", `The picked ${file.name} fails its check. ${cause}`);
    });
    return fill(job, plan, (_, file) => pick(file.name) && bytesOf(pick(file.name)));
  });
}

/** The models in the cache, whoever put them there. */
export async function list(options = {}) {
  return naming(survey(storeFor(options)));
}

/** Delete a model, without asking any server. Its library stays: models share those. */
export async function remove(model, options = {}) {
  return change(model, options, async ({ store, url }) => {
    await dropIndexes(store, url);
    await store.delete(STAGED, url + INDEXES[0]);
    for (const scope of [MODEL, CONFIG, PARTS, STAGED]) await drop(store, scope, inFolder(url));
  });
}

/** Write a cached model to `options.directory`, or else hand its files over as downloads. */
export async function save(model, options = {}) {
  return change(model, options, async ({ store, url, directory, signal }) => {
    await swap({ store, url });
    const [held] = await survey(store, url);
    if (!held?.complete) {
      throw new PreheatError("not-found", `The cache lacks some of ${url}. Preload it first.`);
    }
    const read = async (name) => (await store.get(scopeOf(name), keyOf(url, name))).read();
    const isIndex = (name) => INDEXES.includes(name);
    const names = held.files.toSorted((a, b) => isIndex(a) - isIndex(b));
    if (directory) await refuseOverwrite(directory, names, read);
    for (const name of names) {
      signal?.throwIfAborted();
      const blob = new Blob([await read(name)]);
      if (directory) {
        const handle = await directory.getFileHandle(name, { create: true });
        await blob.stream().pipeTo(await handle.createWritable(), { signal });
      } else {
        const href = URL.createObjectURL(blob);
        Object.assign(document.createElement("a"), { href, download: name }).click();
        await sleep(200); // Chromium drops downloads past ten a second
        URL.revokeObjectURL(href);
      }
    }
    return held.files;
  });
}

/** Drop the library of a model record, the one at a URL, or all whose URL passes a test. */
export async function dropLibrary(library, options = {}) {
  const url = library?.model_lib ?? library;
  if (typeof url === "function") return naming(drop(storeFor(options), LIBRARY, url));
  const href = urlOf(url, location.href, "a library: a URL, or a record with model_lib");
  return naming(drop(storeFor(options), LIBRARY, (key) => key === href || key === url));
}

/** Drop a model's config, so that it is fetched again. */
export async function dropConfig(model, options = {}) {
  return naming(drop(storeFor(options), CONFIG, inFolder(locate(model).url)));
}

// Jobs

/** Every MLC model has the same file names. An empty file is what a cancelled save leaves. */
async function refuseOverwrite(directory, names, read) {
  if (directory.kind !== "directory") {
    throw new PreheatError("usage", "directory has to be a handle from showDirectoryPicker().");
  }
  for await (const [name, handle] of directory) {
    if (!names.includes(name)) continue;
    const [there, own] = [await bytesOf(await handle.getFile()), await read(name)];
    const isSame = there.length === own.length && there.every((byte, at) => byte === own[at]);
    if (there.length && !isSame) {
      const message = `The folder already has another ${name}. Pick an empty folder.`;
      throw new PreheatError("usage", message);
    }
  }
}

/** Run `action` on a model, one at a time among all of a site's tabs. */
async function change(model, options, action) {
  const job = { ...options, ...locate(model), store: storeFor(options), tally: { fetched: 0 } };
  for (const [name, usual] of Object.entries(DEFAULTS)) {
    const least = name === "retries" ? 0 : 1;
    job[name] ??= usual;
    if (!Number.isInteger(job[name]) || job[name] < least) {
      throw new PreheatError("usage", `${name} has to be a whole number, ${least} or more.`);
    }
  }
  const turn = navigator.locks.request(`preheat ${job.url}`, { signal: job.signal }, () =>
    action(job),
  );
  return naming(turn, job.signal);
}

function urlOf(text, base, what) {
  if ((typeof text === "string" || text instanceof URL) && text && URL.canParse(text, base)) {
    return new URL(text, base).href;
  }
  throw new PreheatError("usage", `Expected ${what}.`);
}

/** The folder that WebLLM makes of a model's URL, and the parts of that. */
function locate(model) {
  const what = "a model: org/name, its URL on the server, or a record with model";
  const name = typeof model === "string" ? model.replace(/^preheat:\/\//, "") : model;
  let url = urlOf(name?.model ?? name, import.meta.url, what).replace(/\/?$/, "/");
  if (!/\/resolve\/.+\//.test(url)) url += "resolve/main/";
  const route = /^(https?:\/\/[^?#]+?)\/((?:[^/?#]+\/)?[^/?#]+)\/resolve\/([^/?#]+)\/([^?#]*)$/;
  const [, server, repo, revision, folder] = url.match(route) ?? [];
  if (!server) throw new PreheatError("usage", `Expected ${what}.`);
  return { url, server, repo, revision, folder };
}

/** The first failure stops the rest, and nothing is still running when this ends. */
async function inParallel(job, items, action) {
  const stop = new AbortController();
  const signal = either(stop, job.signal);
  const queue = items.values();
  const lane = async () => {
    for (const item of queue) {
      if (signal.aborted) return;
      await action({ ...job, signal }, item).catch((error) => stop.abort(error));
    }
  };
  await Promise.all(Array.from({ length: Math.min(job.concurrency, items.length) }, lane));
  signal.throwIfAborted();
}

const either = (controller, signal) => AbortSignal.any([controller.signal, signal].filter(Boolean));

function sleep(ms, signal) {
  const over = AbortSignal.any([AbortSignal.timeout(ms), signal].filter(Boolean));
  return over.aborted || new Promise((resolve) => over.addEventListener("abort", resolve));
}

// Plans: {index, files}, where a file is {name, size, hash, mark}. The mark names the file's
// contents: it is the hash, or failing that the revision.

async function planFromServer(job) {
  const commit = await commitOf(job);
  const rows = await listFolder(job, commit);
  const describe = (name, md5) => {
    const row = rows.get(name);
    if (!row) throw new PreheatError("not-found", `${job.url} has no ${name}. Upload it again.`);
    const hash = row.lfs ? hashOf("sha256", row.lfs.oid) : hashOf("git", row.oid);
    const from = keyOf(`${job.server}/${job.repo}/resolve/${commit}/${job.folder}`, name);
    return { name, size: row.size, from, hash: hash ?? md5, mark: hash ?? md5 ?? commit };
  };
  const names = INDEXES.filter((name) => rows.has(name));
  const index = describe(names[0] ?? INDEXES[0]);
  const bytes = await download(job, index);
  const shards = shardsOf(index.name, bytes).map(({ name, size, hash }) => {
    const file = describe(name, hash);
    if (file.size === size) return file;
    const sizes = `has ${file.size} bytes, and ${index.name} says ${size}`;
    throw new PreheatError("corrupt", `${name} at ${job.url} ${sizes}. Upload the model again.`);
  });
  const extras = EXTRAS.filter((name) => rows.has(name)).map((name) => describe(name));
  return { index: { ...index, names, bytes }, files: [...extras, ...shards], exhaustive: true };
}

async function planFromFiles(pick, cause) {
  const names = INDEXES.filter(pick);
  const refusal = (name) =>
    new PreheatError("usage", `Pick ${name} too: the server is no help. ${cause.message}`, cause);
  if (!names.length) throw refusal(INDEXES[0]);
  const bytes = asUtf8(await bytesOf(pick(names[0])));
  const shards = shardsOf(names[0], bytes);
  // Without a hash, nothing shows that a cached shard belongs with the picked ones.
  const unknown = shards.find((shard) => !shard.hash && !pick(shard.name));
  if (unknown) throw refusal(unknown.name);
  const extras = EXTRAS.filter(pick).map((name) => ({ name, size: pick(name).size }));
  const files = [...extras, ...shards].map((file) => ({ ...file, mark: file.hash }));
  return { index: { names, bytes }, files };
}

/** WebLLM reads no other encoding, and some editors save UTF-16. */
function asUtf8(bytes) {
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()];
  return encoding ? new TextEncoder().encode(new TextDecoder(encoding).decode(bytes)) : bytes;
}

function shardsOf(name, bytes) {
  try {
    const { records } = parse(bytes);
    if (!records?.length) throw new Error("it lists no shards");
    return records.map(({ dataPath, nbytes, md5sum }) => {
      const shown = JSON.stringify(dataPath);
      if (typeof dataPath !== "string" || !/^(?!\s)[^/\\?#%:]*[^/\\?#%:.\s]$/.test(dataPath)) {
        throw new Error(`${shown} is not a file beside it`);
      }
      if (!Number.isInteger(nbytes) || nbytes < 0) throw new Error(`${shown} has no valid nbytes`);
      return { name: dataPath, size: nbytes, hash: hashOf("md5", md5sum) };
    });
  } catch (error) {
    const advice = "Use the one that MLC wrote.";
    const message = `${name} is not an MLC index (${error.message}). ${advice}`;
    throw new PreheatError("corrupt", message, error);
  }
}

/** Bring the cache in line with `plan`. `obtain` gives a file's checked bytes, or nothing. */
async function fill(job, { index, files, exhaustive }, obtain) {
  const { store, url, tally } = job;
  const total = files.reduce((sum, file) => sum + file.size, 0);
  const sizes = new Map();
  const report = (file, size) => {
    sizes.set(file, size);
    const loaded = [...sizes.values()].reduce((sum, part) => sum + part);
    job.onProgress?.({ loaded, total, fetched: tally.fetched });
  };
  tally.fetched = 0;

  const [kept, staged] = [new Set(), new Set()];
  await inParallel(job, files, async (_, file) => {
    if (await isSound(job, file, scopeOf(file.name))) kept.add(file.name);
    else if (await isSound(job, file, STAGED)) staged.add(file.name);
    else return;
    report(file, file.size);
  });
  await drop(store, STAGED, (key) => inFolder(url)(key) && !staged.has(nameOf(key)));
  const names = (test) => files.filter(test).map((file) => file.name);
  const isHere = (file) => kept.has(file.name) || staged.has(file.name);
  const changed = names((file) => !kept.has(file.name));
  const isOther = await hasOtherShards(job, index);
  const dropsExtras = exhaustive || isOther;
  const stay = [...kept, ...EXTRAS.filter((name) => !dropsExtras && !changed.includes(name))];
  const indexes = [...new Set([INDEXES[0], ...index.names])];
  const [held] = await survey(store, url);
  const isStale = (name) => !stay.includes(name) && !INDEXES.includes(name);
  // A shard that fails the very hash which the cached index gives it is damaged, not old.
  const isDamaged = (shard) => !isOther && shard.hash && changed.includes(shard.name);
  const isWhole = held?.complete && !shardsOf(index.names[0], index.bytes).some(isDamaged);
  const isUpdate = isWhole && (isOther || held.files.some(isStale));
  if (!isUpdate) await clear(job, stay, changed);

  const keep = (name, bytes, mark) =>
    store.put(isUpdate ? STAGED : scopeOf(name), keyOf(url, name), bytes, mark).catch(async (e) => {
      throw await storageError(e, name, total, isUpdate);
    });
  const wanted = files.filter((file) => !isHere(file));
  wanted.sort((a, b) => b.size - a.size); // so that the largest does not finish alone
  await inParallel(job, wanted, async (lane, file) => {
    const bytes = await obtain(lane, file, (size) => report(file, size));
    if (!bytes) return;
    await keep(file.name, bytes, file.mark);
    kept.add(file.name);
    report(file, file.size);
  });

  const missing = names((file) => !isHere(file));
  if (!isUpdate) {
    await unstage(job);
    for (const name of indexes) await keep(name, index.bytes);
  } else if (!missing.length) {
    await keep(INDEXES[0], index.bytes, encodeURI(JSON.stringify({ stay, changed, indexes })));
    await swap(job);
  }
  if (!missing.length) await drop(store, PARTS, inFolder(url));
  const unchecked = names((file) => !file.hash && isHere(file));
  return { url, size: total, fetched: tally.fetched, missing, unchecked };
}

/** Every stale file goes before any new one comes: WebLLM must never see two versions mixed. */
async function clear({ store, url }, stay, changed) {
  if (changed.some((name) => !EXTRAS.includes(name))) await dropIndexes(store, url);
  const spared = [...stay, ...INDEXES];
  const isStale = (key) => inFolder(url)(key) && !spared.includes(nameOf(key));
  for (const scope of [MODEL, CONFIG]) await drop(store, scope, isStale);
}

async function unstage({ store, url }) {
  for (const key of (await store.keys(STAGED)).filter(inFolder(url))) {
    if (nameOf(key) === INDEXES[0]) continue;
    const { mark, read } = await store.get(STAGED, key);
    await store.put(scopeOf(nameOf(key)), key, await read(), mark);
    await store.delete(STAGED, key);
  }
}

/** Put a whole update in place. Its index, staged last, says how: a later call can finish this. */
async function swap({ store, url }) {
  const index = await store.get(STAGED, url + INDEXES[0]);
  if (!index) return;
  const { stay, changed, indexes } = JSON.parse(decodeURI(index.mark));
  const waiting = (await store.keys(STAGED)).filter(inFolder(url)).map(nameOf);
  const moved = changed.filter((name) => !waiting.includes(name));
  await dropIndexes(store, url);
  await clear({ store, url }, [...stay, ...moved], []);
  await unstage({ store, url });
  for (const name of indexes) await store.put(MODEL, url + name, await index.read());
  await store.delete(STAGED, url + INDEXES[0]);
}

async function hasOtherShards({ store, url }, { names: [name], bytes }) {
  const cached = await cachedShards(store, url, INDEXES[0]);
  return Boolean(cached) && JSON.stringify(cached) !== JSON.stringify(shardsOf(name, bytes));
}

/** What a cached index lists, or nothing if it is absent or cannot be read. */
async function cachedShards(store, url, name) {
  const read = async () => shardsOf(name, await (await store.get(MODEL, url + name)).read());
  return read().catch(() => undefined);
}

async function isSound({ store, url, verify }, file, scope) {
  const place = [scope, keyOf(url, file.name)];
  const entry = await store.get(...place).catch(() => undefined);
  if (!entry) return false;
  const marked = Boolean(file.mark) && entry.mark === file.mark;
  if (!file.hash || (marked && !verify)) return marked;
  const bytes = await entry.read().catch(() => undefined);
  if (!bytes || !(await passes(file, bytes))) return false;
  if (!marked) await store.put(...place, bytes, file.mark).catch(() => {}); // only saves a hash
  return true;
}

async function survey(store, only) {
  const folders = new Map();
  for (const scope of [CONFIG, MODEL, PARTS, STAGED]) {
    for (const key of await store.keys(scope)) {
      const folder = folderOf(key);
      if (!folders.has(folder)) folders.set(folder, []);
      if (scope === CONFIG || scope === MODEL) folders.get(folder).push(nameOf(key));
    }
  }
  const models = [];
  for (const url of [...folders.keys()].sort().filter((url) => !only || url === only)) {
    const files = folders.get(url).sort();
    const name = INDEXES.find((index) => files.includes(index));
    const shards = name && (await cachedShards(store, url, name));
    const complete = Boolean(shards?.every((shard) => files.includes(shard.name)));
    const size = complete ? shards.reduce((sum, shard) => sum + shard.size, 0) : null;
    models.push({ url, complete, size, files });
  }
  return models;
}

// The server

/** One request. `read` calls `alive` whenever bytes come, and `broken` with what cut it short. */
async function ask(job, url, headers, read) {
  const stop = new AbortController();
  let timer;
  const alive = () => {
    clearTimeout(timer);
    timer = setTimeout(() => stop.abort(new Error(`silent for ${job.timeout} ms`)), job.timeout);
  };
  if (job.token) headers = { ...headers, Authorization: `Bearer ${job.token}` };
  const broken = (error) => {
    job.signal?.throwIfAborted();
    const why = (stop.signal.reason ?? error).message;
    const advice = "Check that the server is up, and that --public covers this model.";
    throw new PreheatError("network", `Cannot fetch ${url} (${why}). ${advice}`, error);
  };
  try {
    alive();
    const request = { headers, cache: "no-store", signal: either(stop, job.signal) };
    const response = await fetch(url, request).catch(broken);
    if (!response.ok) throw await refusalOf(url, response);
    return await read(response, { alive, broken });
  } finally {
    clearTimeout(timer);
    stop.abort();
  }
}

async function refusalOf(url, response) {
  const { status } = response;
  const codes = { 401: "denied", 403: "denied", 404: "not-found", 408: "network", 429: "network" };
  const said = (await response.text().catch(() => "")).trim().slice(0, 300);
  const code = codes[status] ?? (status >= 500 ? "network" : "refused");
  return new PreheatError(code, `The server answered ${status} for ${url}. ${said}`.trim());
}

/** Only failures in a row count: one after which `reached()` is further on starts them again. */
async function retrying(job, attempt, reached = () => 0) {
  for (let failures = 0, furthest = reached(); ; failures++) {
    try {
      return await attempt();
    } catch (error) {
      if (reached() > furthest) [failures, furthest] = [0, reached()];
      if (error.code !== "network" || failures >= job.retries) throw error;
    }
    await sleep(pauseAfter(failures), job.signal);
    job.signal?.throwIfAborted();
  }
}

/** Every later request names this commit, so a branch that moves meanwhile changes nothing. */
async function commitOf(job, [name, ...others] = INDEXES) {
  const read = (response) => response.headers.get("X-Repo-Commit");
  let commit;
  try {
    commit = await retrying(job, () => ask(job, job.url + name, { Range: "bytes=0-0" }, read));
  } catch (error) {
    if (error.code !== "not-found") throw error;
    if (others.length) return commitOf(job, others);
    const message = `There is no MLC model at ${job.url}: it has no ${INDEXES.join(" or ")}.`;
    throw new PreheatError("not-found", `${message} ${error.message}`, error);
  }
  if (commit) return encodeURIComponent(commit);
  const advice = "Check that it is a Preheat server, and that no proxy drops that header.";
  throw new PreheatError("network", `${job.server} sent no X-Repo-Commit. ${advice}`);
}

async function listFolder(job, commit) {
  const rows = new Map();
  const pages = new Set([`${job.server}/api/models/${job.repo}/tree/${commit}/${job.folder}`]);
  const read = async (response, { broken }) => {
    for (const row of await response.json().catch(broken)) {
      if (row.type === "file") rows.set(row.path.split("/").pop(), row);
    }
    const [, next] = response.headers.get("Link")?.match(/<([^>]+)>\s*;\s*rel="?next/) ?? [];
    // Only the query is taken, so the token goes nowhere else.
    if (next) pages.add(new URL(new URL(next, response.url).search, response.url).href);
  };
  for (const page of pages) await retrying(job, () => ask(job, page.replace(/\/$/, ""), {}, read));
  return rows;
}

/** A file's checked bytes. With `report`, what has come so far outlives a failure or the tab. */
async function download(job, file, report) {
  const { store } = job;
  const bytes = new Uint8Array(file.size);
  const key = keyOf(job.url, file.name);
  let [have, saved, savedAt] = [0, 0, performance.now()];
  while (report && have < file.size) {
    const entry = await store.get(PARTS, `${key}?${have}`).catch(() => undefined);
    const part = entry?.mark === file.mark && (await entry.read().catch(() => undefined));
    if (!part?.length || have + part.length > file.size) break;
    bytes.set(part, have);
    saved = have += part.length;
  }
  const checkpoint = async () => {
    if (!report || have === saved) return;
    // Parts only save fetching, so failing to store one is no failure.
    await store.put(PARTS, `${key}?${saved}`, bytes.slice(saved, have), file.mark).catch(() => {});
    [saved, savedAt] = [have, performance.now()];
  };
  const forget = async () => {
    if (saved) await drop(store, PARTS, (part) => part.startsWith(`${key}?`));
    saved = 0;
  };
  const receive = async (response, { alive, broken }) => {
    if (response.status !== 206) {
      have = 0; // the server's way to say that what it sent before is void
      await forget();
    } else if (!response.headers.get("Content-Range")?.startsWith(`bytes ${have}-`)) {
      broken(new Error("the reply holds another range"));
    }
    const reader = response.body.getReader();
    for (let chunk; (chunk = (await reader.read().catch(broken)).value); alive()) {
      if (have + chunk.length > file.size) broken(new Error("the reply is too long"));
      bytes.set(chunk, have);
      have += chunk.length;
      job.tally.fetched += chunk.length;
      report?.(have);
      if (performance.now() - savedAt > CHECKPOINT) await checkpoint();
    }
    if (have < file.size) broken(new Error("the reply ended early"));
  };
  // A reply can break after its last byte, and a range that starts at the end is refused.
  const rest = () =>
    have < file.size && ask(job, file.from, have ? { Range: `bytes=${have}-` } : {}, receive);
  for (let copies = 0; copies < BAD_COPIES; copies++, have = 0) {
    try {
      await retrying(job, rest, () => have);
    } catch (error) {
      await checkpoint();
      throw error;
    }
    await forget();
    if (await passes(file, bytes)) return bytes;
  }
  const advice = "Run `preheat verify` on the server, and check any proxy in between.";
  throw new PreheatError("corrupt", `${file.from} failed its check ${BAD_COPIES} times. ${advice}`);
}

// Checks

const DIGESTS = {
  sha256: { digits: 64, of: (bytes) => crypto.subtle.digest("SHA-256", bytes) },
  git: {
    digits: 40,
    of: async (bytes) =>
      crypto.subtle.digest("SHA-1", await bytesOf(new Blob([`blob ${bytes.length}\0`, bytes]))),
  },
  md5: { digits: 32, of: md5 },
};

function hashOf(kind, hex) {
  const valid = new RegExp(`^[0-9a-f]{${DIGESTS[kind].digits}}$`, "i").test(hex);
  return valid ? `${kind}:${hex.toLowerCase()}` : undefined;
}

async function passes({ size, hash }, bytes) {
  if (bytes.length !== size || !hash) return bytes.length === size;
  const [kind, expected] = hash.split(":");
  const digest = new Uint8Array(await DIGESTS[kind].of(bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("") === expected;
}

/** RFC 1321, which browsers do not offer. */
async function md5(bytes) {
  const sines = Int32Array.from({ length: 64 }, (_, i) => Math.abs(Math.sin(i + 1)) * 2 ** 32);
  const shifts = [7, 12, 17, 22, 5, 9, 14, 20, 4, 11, 16, 23, 6, 10, 15, 21];
  const state = Int32Array.of(0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476);
  const absorb = (part) => {
    const view = new DataView(part.buffer, part.byteOffset, part.length);
    for (let at = 0; at < part.length; at += 64) {
      let [a, b, c, d] = [state[0], state[1], state[2], state[3]];
      for (let i = 0; i < 64; i++) {
        let mix, word;
        if (i < 16) (mix = (b & c) | (~b & d)), (word = i);
        else if (i < 32) (mix = (d & b) | (~d & c)), (word = 5 * i + 1);
        else if (i < 48) (mix = b ^ c ^ d), (word = 3 * i + 5);
        else (mix = c ^ (b | ~d)), (word = 7 * i);
        const sum = (a + mix + sines[i] + view.getInt32(at + 4 * (word & 15), true)) | 0;
        const shift = shifts[((i >> 4) << 2) | (i & 3)];
        (a = d), (d = c), (c = b);
        b = (b + ((sum << shift) | (sum >>> (32 - shift)))) | 0;
      }
      (state[0] += a), (state[1] += b), (state[2] += c), (state[3] += d);
    }
  };
  const whole = bytes.length - (bytes.length % 64);
  const step = 4 << 20; // the page gets a turn about every frame
  for (let at = 0; at < whole; at += step) {
    if (at && !globalThis.document?.hidden) await sleep(0); // a hidden tab's timers take a second
    absorb(bytes.subarray(at, Math.min(at + step, whole)));
  }
  const tail = new Uint8Array(bytes.length - whole < 56 ? 64 : 128);
  tail.set([...bytes.subarray(whole), 0x80]);
  new DataView(tail.buffer).setBigUint64(tail.length - 8, BigInt(bytes.length) * 8n, true);
  absorb(tail);
  return state.buffer;
}

// WebLLM's caches. An entry is {mark, read()}.

const keyOf = (folder, name) => new URL(name, folder).href;
const folderOf = (key) => key.slice(0, key.lastIndexOf("/") + 1);
const nameOf = (key) => decodeURIComponent(key.slice(folderOf(key).length));
const inFolder = (url) => (key) => folderOf(key) === url;
const scopeOf = (name) => (CONFIGS.includes(name) ? CONFIG : MODEL);
const bytesOf = async (body) => new Uint8Array(await body.arrayBuffer());
const parse = (bytes) => JSON.parse(new TextDecoder().decode(bytes));

async function drop(store, scope, test) {
  const keys = (await store.keys(scope)).filter((key) => test(key));
  for (const key of keys) await store.delete(scope, key);
  return keys;
}

async function dropIndexes(store, url) {
  for (const name of INDEXES) await store.delete(MODEL, url + name);
}

/** The browser's own errors, from its storage or the user's files, say nothing of what to do. */
function naming(promise, signal) {
  return promise.catch((error) => {
    if (!(error instanceof DOMException) || error === signal?.reason) throw error;
    const advice = "Check that this site is allowed to store data, and that the disk has room.";
    throw new PreheatError("storage", `The browser refused access (${error}). ${advice}`, error);
  });
}

async function storageError(error, name, total, isUpdate) {
  if (error?.name !== "QuotaExceededError") {
    return new PreheatError("storage", `The browser cannot store ${name} (${error}).`, error);
  }
  const megabytes = (size) => `${(size / 1e6).toFixed(1)} MB`;
  const { usage } = await navigator.storage.estimate();
  const message =
    `This site's storage quota is full, so ${name} cannot be kept. The model takes ` +
    `${megabytes(total)}, and the site holds ${megabytes(usage)}. Remove another model, ` +
    "free some disk space, or leave private browsing." +
    (isUpdate ? " The old version is kept until the new one is whole: remove() frees it." : "");
  return new PreheatError("quota", message, error);
}

function storeFor({ useIndexedDBCache, cacheBackend = useIndexedDBCache ? "indexeddb" : "cache" }) {
  if (!globalThis.isSecureContext) {
    const message = "Checking and caching need a secure page, as WebGPU does.";
    throw new PreheatError("usage", `${message} Serve this page over https, or from localhost.`);
  }
  if (cacheBackend === "cache") return cacheApi;
  if (cacheBackend === "indexeddb") return indexedDb;
  throw new PreheatError("usage", `cacheBackend is "cache" or "indexeddb", not "${cacheBackend}".`);
}

const cacheApi = {
  keys: async (scope) => (await (await caches.open(scope)).keys()).map((request) => request.url),
  delete: async (scope, key) => (await caches.open(scope)).delete(key, { ignoreVary: true }),
  async get(scope, key) {
    const response = await (await caches.open(scope)).match(key, { ignoreVary: true });
    return response && { mark: response.headers.get(MARK), read: () => bytesOf(response) };
  },
  async put(scope, key, bytes, mark = "") {
    await (await caches.open(scope)).put(key, new Response(bytes, { headers: { [MARK]: mark } }));
  },
};

// WebLLM's rows are {url, data}: an index as parsed JSON, and all else as an ArrayBuffer.
const indexedDb = {
  keys: (scope) => transact(scope, "readonly", (rows) => rows.getAllKeys()),
  delete: (scope, key) => transact(scope, "readwrite", (rows) => rows.delete(key)),
  async get(scope, key) {
    const row = await transact(scope, "readonly", (rows) => rows.get(key));
    const read = async () => {
      const data = row.original ?? row.data;
      if (data instanceof ArrayBuffer) return new Uint8Array(data);
      return new TextEncoder().encode(JSON.stringify(data));
    };
    return row && { mark: row.mark, read };
  },
  async put(scope, url, bytes, mark) {
    const row = { url, mark, data: bytes.buffer };
    if (INDEXES.includes(nameOf(url))) [row.original, row.data] = [row.data, parse(bytes)];
    await transact(scope, "readwrite", (rows) => rows.put(row));
  },
};

async function transact(scope, mode, action) {
  const database = await new Promise((resolve, reject) => {
    const opening = indexedDB.open(scope, 1);
    opening.onupgradeneeded = () => opening.result.createObjectStore("urls", { keyPath: "url" });
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  // A full quota shows only as an abort, after the request itself has succeeded.
  return new Promise((resolve, reject) => {
    const transaction = database.transaction("urls", mode);
    const request = action(transaction.objectStore("urls"));
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  }).finally(() => database.close());
}
