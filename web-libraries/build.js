// Writes the page's vendor folder: one bundle, and the licence of each package in it.

import { readFileSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const VENDOR = "../langcode/frontends/web/static/vendor";

const { metafile } = await build({
  entryPoints: ["codemirror.js"],
  outdir: VENDOR,
  bundle: true,
  minify: true,
  format: "esm",
  metafile: true,
  banner: { js: "// CodeMirror, built by web-libraries/build.js. See LICENSES.txt." },
});

const bundled = Object.keys(Object.values(metafile.outputs)[0].inputs);
const folders = new Set(bundled.flatMap((path) => path.match(/^node_modules\/(@[^/]+\/)?[^/]+/)?.[0] ?? []));
const notices = [...folders].sort().map((folder) => {
  const { name, version } = JSON.parse(readFileSync(`${folder}/package.json`));
  return `${name} ${version}\n\n${readFileSync(`${folder}/LICENSE`, "utf8").trim()}\n`;
});
writeFileSync(`${VENDOR}/LICENSES.txt`, notices.join("\n----\n\n"));
