"""Real files of each format, written by the formats' usual libraries."""

import docx
from fpdf import FPDF
from PIL import Image

PAGES = [
    "The pump needs fresh oil every 300 hours of running.",
    "The valve opens at a pressure of 12 bar, and no sooner.",
]


def picture(colour="red"):
    return Image.new("RGB", (96, 80), colour)


def write_pdf(path, pages=PAGES, password=None, figure=False):
    """A page that is None is a scan."""
    pdf = FPDF()
    if password:
        pdf.set_encryption(owner_password=password, user_password=password)
    pdf.set_font("helvetica")
    for text in pages:
        pdf.add_page()
        if text:
            pdf.multi_cell(0, 8, text)
        if figure or not text:
            pdf.image(picture(), 10, 30)
    pdf.output(str(path))
    return path


def write_docx(path):
    document = docx.Document()
    document.add_paragraph(PAGES[0])
    for cell, text in zip(document.add_table(1, 2).rows[0].cells, ["Valve", "12 bar"], strict=True):
        cell.text = text
    document.save(str(path))
    return path
