project:
  output-dir: _docs

website:
  title: "outheads"
  site-url: "/"
  description: "Swap a network's output layer in one line of fastai, and find out whether it helped"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
