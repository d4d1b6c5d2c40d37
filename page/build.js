// Bundles the page into the Python package. With --check, it only says whether what is there matches the source.
import { existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { build } from "esbuild";

const licences = ["preact", "@dagrejs/dagre", "@dagrejs/graphlib"].map((name) => {
  const file = readdirSync(`node_modules/${name}`).find((each) => each.startsWith("LICENSE"));
  return `${name}\n\n${readFileSync(`node_modules/${name}/${file}`, "utf8").trim()}`;
});

const { outputFiles } = await build({
  entryPoints: [
    { in: "src/main.tsx", out: "inspector" },
    { in: "src/styles/main.css", out: "inspector" },
    { in: "src/icon.svg", out: "icon" },
  ],
  loader: { ".svg": "copy" },
  outdir: "../streamgraph/server/static",
  bundle: true,
  minify: true,
  target: "es2023",
  legalComments: "none",
  // In the script itself, so that every exported file carries them.
  banner: { js: `/*! This page includes:\n\n${licences.join("\n\n")}\n*/` },
  write: false,
});

for (const { path, text } of outputFiles) {
  if (!process.argv.includes("--check")) writeFileSync(path, text);
  else if (!existsSync(path) || readFileSync(path, "utf8") !== text) {
    console.error(`${path} does not match its source. Run \`npm run build\` in page/.`);
    process.exitCode = 1;
  }
}
