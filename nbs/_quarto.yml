project:
  type: website

format:
  html:
    theme: [cosmo, site.scss]
    toc: true
    code-overflow: wrap
    include-after-body: [search.html, tables.html]
    html-math-method: mathml  # which needs no script
    grid:
      body-width: 950px

website:
  navbar:
    background: primary
    search: true
  page-navigation: true
  sidebar:
    style: floating

metadata-files: [nbdev.yml, sidebar.yml]
