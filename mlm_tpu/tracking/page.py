"""What the report and the comparison share: an HTML page that fits a phone and requests nothing."""

from html import escape

# It tells our pages from a user's files. If it changed, `report` would refuse to replace the pages that it has written.
SIGNATURE = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="mlm-tpu report">\n'

_HEAD = """\
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
"""
_STYLE = """\
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff }
body { max-width: 68em; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { margin-bottom: 0; font-size: 1.7em; line-height: 1.2 }
pre { white-space: pre-wrap; background: #f4f5f7; padding: .8em; border-radius: 4px }
.note { color: #555; font-size: .9em }
.charts { display: grid; grid-template-columns: minmax(0, 1fr); gap: 1.5em 2em; margin: 1em 0 }
figure { margin: 0 }
figcaption { font-weight: 600 }
figure p { margin: 0 }
figure > svg { display: block; width: 100%; height: auto }
figure path { vector-effect: non-scaling-stroke }
.legend { display: flex; flex-wrap: wrap; gap: .1em 1em; margin: 0; padding: 0; list-style: none; font-size: .9em }
.swatch { width: 28px; height: 10px; margin-right: .3em }
@media (min-width: 48em) { .charts { grid-template-columns: repeat(2, minmax(0, 1fr)) } }
/* A chart's text grows with the chart, so it is set smaller where charts are wide. */
@media (min-width: 32em) and (max-width: 47.99em), (min-width: 62em) { figure text { font-size: 8.5px !important } }
"""


def render_page(title: str, body: str, style: str = "") -> str:
    """`title` is text. `body` is HTML, and `style` is CSS that the page needs besides the shared one."""
    heading = escape(title)
    return (
        f"{SIGNATURE}{_HEAD}<title>{heading}</title>\n<style>\n{_STYLE}{style}</style>\n"
        f"<h1>{heading}</h1>\n{body}\n</html>\n"
    )


def render_note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'
