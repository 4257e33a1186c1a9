"""Reading a report or a comparison as its reader does: charts by their titles, curves by their axes, tables by rows."""

import re
from html import unescape

import numpy as np


def charts(html):
    """The HTML of each chart, by its title."""
    found = re.findall(r"<figcaption>(.*?)</figcaption>(.*?)</figure>", html, re.DOTALL)
    return {unescape(title): chart for title, chart in found}


def curves(chart):
    """The points of each curve that has markers, in the SVG's coordinates."""
    groups = re.findall(r"<g clip-path=.*?</g>", chart, re.DOTALL)
    return [np.array(re.findall(r'x="(\S+)" y="(\S+)"', group), float) for group in groups]


def x_values(chart):
    """Those of each curve, read off the labels of the x axis."""
    labels = re.findall(r'text-anchor: middle" x="(\S+)"[^>]*>([\d.]+)(k?)<', chart)
    positions = [float(position) for position, _, _ in labels]
    values = [float(number) * (1000 if suffix else 1) for _, number, suffix in labels]
    slope, offset = np.polyfit(positions, values, 1)
    return [(slope * points[:, 0] + offset).round(2).tolist() for points in curves(chart)]


def table(page, heading):
    """The cells of each row by its label, with a star after a bold one. The header's label is empty."""
    section = page.partition(f"<h2>{heading}</h2>")[2].partition("<h2>")[0].replace("</strong>", "*")
    rows = {}
    for row in re.findall(r"<tr>(.*?)</tr>", section, re.DOTALL):
        cells = re.findall(r"<t[hd]\b[^>]*>(.*?)</t[hd]>", row, re.DOTALL)
        label, *values = (unescape(re.sub(r"<[^>]*>", "", cell)) for cell in cells)
        rows[label] = values
    return rows
