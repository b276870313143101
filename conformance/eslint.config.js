// Run from the repository's root, so that it covers the server's scripts too.
import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["target/", "**/.venv/"] },
  js.configs.recommended,
  {
    files: ["conformance/**/*.{js,mjs}", "examples/chat/*.js", "examples/chat/server/*.js"],
    languageOptions: { globals: globals.node },
  },
  // Browser tests hold functions that run in the page.
  {
    files: ["server/**/*.js", "examples/*.js", "examples/chat/page/*.js", "conformance/**/browser*.js", "conformance/browser/**/*.js"],
    languageOptions: { globals: globals.browser },
  },
];
