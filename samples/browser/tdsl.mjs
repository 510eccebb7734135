// Loads a module that tdslc wrote with `--target wasm32-wasi -o NAME.wasm`, in a browser or in Node.

const WASI_SUCCESS = 0;
const WASI_BAD_DESCRIPTOR = 8; // every other import is about files, and there are none

export class Module {
  // `bytes` is the contents of the .wasm file.
  static async load(bytes) {
    const module = new Module();
    const implemented = {
      fd_write: (descriptor, ...rest) => module.#printBuffers(...rest),
      random_get: (address, length) => {
        crypto.getRandomValues(module.getView(Uint8Array, address, length));
        return WASI_SUCCESS;
      },
    };
    const wasi = new Proxy(implemented, { get: (target, name) => target[name] ?? (() => WASI_BAD_DESCRIPTOR) });
    const { instance } = await WebAssembly.instantiate(bytes, { wasi_snapshot_preview1: wasi });
    module.exports = instance.exports;
    module.exports._initialize();
    return module;
  }

  // A view is valid only until the next call, which may grow the memory.
  getView(ArrayType, address, length) {
    return new ArrayType(this.exports.memory.buffer, address >>> 0, length);
  }

  // Copies a typed array to new memory, and returns its address. `exports.free()` releases it.
  allocateCopy(array) {
    const address = this.exports.malloc(Math.max(array.byteLength, 1));
    if (!address) throw new Error(`cannot allocate ${array.byteLength} bytes`);
    this.getView(array.constructor, address, array.length).set(array);
    return address;
  }

  // Calls a function with the default context. An address or a `float` is a Number, and a size or an `int` a BigInt.
  callFunction(name, ...parameters) {
    const status = this.exports[name](0, ...parameters);
    if (status === 0) return;
    const message = this.getView(Uint8Array, this.exports.tdsl_message(0));
    throw new Error(new TextDecoder().decode(message.subarray(0, message.indexOf(0))));
  }

  #decoder = new TextDecoder();
  #pendingText = "";

  // `vectors` is the address of `count` pairs of an address and a length.
  #printBuffers(vectors, count, writtenAddress) {
    const words = this.getView(Uint32Array, vectors, 2 * count);
    let byteCount = 0;
    for (let i = 0; i < words.length; i += 2) {
      this.#pendingText += this.#decoder.decode(this.getView(Uint8Array, words[i], words[i + 1]), { stream: true });
      byteCount += words[i + 1];
    }
    const lines = this.#pendingText.split("\n");
    this.#pendingText = lines.pop();
    for (const line of lines) console.log(line);
    this.getView(Uint32Array, writtenAddress, 1)[0] = byteCount;
    return WASI_SUCCESS;
  }
}
