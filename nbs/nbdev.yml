project:
  output-dir: _docs

website:
  title: "outheads"
