// It is run from the repository's root, so that it covers the page too.
import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import typescript from "typescript-eslint";

export default defineConfig(
  { ignores: ["**/dist", "**/generated"] },
  js.configs.recommended,
  {
    files: ["**/*.ts"],
    extends: [typescript.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
  },
  // The type checker knows a browser's names, and a test fails on one that is missing.
  { files: ["web/*.js", "tests/**/*.mjs"], rules: { "no-undef": "off" } },
);
