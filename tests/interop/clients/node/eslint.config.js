import js from "@eslint/js";

export default [
  js.configs.recommended,
  // The type checker knows the browser's globals.
  { files: ["**/console/page/*.js"], rules: { "no-undef": "off" } },
];
