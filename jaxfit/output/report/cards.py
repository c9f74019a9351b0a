"""The report's cards on cross-links and on a validation, with the data that their rods and charts draw."""

from collections.abc import Sequence
from html import escape

from jaxfit.chemistry.results import ChainSequence
from jaxfit.jobs.results import MeasuredLink, Result
from jaxfit.maps.validation.results import Validation
from jaxfit.output.links import LINKS, describe_links, link_rows
from jaxfit.output.report.stereochemistry import ramachandran_data, stereochemistry_cards
from jaxfit.output.report.table import badge, chart_values, remark_row
from jaxfit.output.sequences import MEANINGS, SEQUENCES, describe_best, describe_shift
from jaxfit.output.validation import (
    IMITATION,
    Measure,
    blob_file,
    blob_place,
    mass_text,
    measures,
    stereochemistry_measures,
)

# Blue and red, which most colour-blind readers can tell apart.
COLOURS = {"met": (0.05, 0.3, 0.9), "violated": (0.9, 0.1, 0.1)}
RADIUS = 0.6  # Å
MOST_LISTED = 500
_CHARTS = """
<section class="card">
  <h2>Agreement at each residue</h2>
  <p class="note">The correlation (blue) and the Q-score (orange), as in residues.csv.</p>
  <div class="chart" id="agreement"></div>
</section>
<section class="card">
  <h2>Model-map FSC</h2>
  <p class="note">Under a soft mask round the model. The dotted line is the stated resolution.</p>
  <div class="chart" id="fsc"></div>
</section>"""


def link_rods(links: Sequence[MeasuredLink]) -> dict[str, object] | None:
    """For the page's scripts."""
    rods = [
        {
            "status": link.status,
            "rows": [end.row for end in link.ends],
            "ends_xyz": [end.position_xyz.round(1).tolist() for end in link.ends],
        }
        for link in links
        if link.ends
    ]
    colours = {status: [round(255 * part) for part in colour] for status, colour in COLOURS.items()}
    return {"rods": rods, "colours": colours, "radius": RADIUS} if rods else None


def links_card(result: Result) -> str:
    if not result.links:
        return ""
    rows = [row for row in link_rows(result) if row["distance"] is not None]
    rows.sort(key=lambda row: (row["body1"] == row["body2"], row["max_distance"] - row["distance"]))
    lines = "".join(
        f"<tr><td>{escape('{protein1}:{res1} – {protein2}:{res2}'.format(**row))}</td>"
        f"<td>{escape('{site1} – {site2}'.format(**row))}</td>"
        f"<td>{'within' if row['body1'] == row['body2'] else 'between'}</td>"
        f"<td>{row['distance']:.1f}</td><td>{row['max_distance']:g}</td><td>{badge(row['status'])}</td></tr>"
        for row in rows[:MOST_LISTED]
    )
    names = ("In the table", "In the result", "Bodies", "Length (Å)", "Limit (Å)", "")
    note = f"{describe_links(result)} Met links are drawn blue, and violated ones red. {LINKS} has them all."
    return _table_card("Cross-links", escape(note), names, lines)


def measures_card(validation: Validation) -> str:
    def row(own: list[Measure], notes: Sequence[str]) -> str:
        listed = "".join(
            f'<div><h2>{name}</h2><p class="value">{escape(value)}</p>'
            f'<p class="note">{escape(text)}</p></div>'
            for name, value, text in own
        )
        remarks = "".join(f'<p class="note">{escape(note)}</p>' for note in notes)
        return listed and f'<div class="measures">{listed}</div>{remarks}'

    rows = row(measures(validation), validation.notes) + row(
        stereochemistry_measures(validation), [IMITATION]
    )
    return f'<section class="card wide">{rows}</section>'


def detail_cards(validation: Validation) -> str:
    body = '<p class="note">No piece of difference.mrc stands out of the noise.</p>'
    if validation.blobs:
        head = "".join(f"<th>{name}</th>" for name in ("Mask", "Mass", "x, y, z in Å", "Peak", "Place"))
        rows = [
            (
                blob_file(number),
                mass_text(blob.mass_da),
                ", ".join(f"{value:.1f}" for value in blob.position_xyz),
                f"{blob.peak_sigmas:.0f} σ",
                blob_place(validation, blob),
            )
            for number, blob in enumerate(validation.blobs, 1)
        ]
        cells = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows)
        body = (
            '<p class="note">Pieces of difference.mrc, numbered in the view. Masses are estimates. '
            "To find what a piece is, give its mask to <code>jaxfit screen --mask</code>.</p>"
            f"<table><thead><tr>{head}</tr></thead><tbody>{cells}</tbody></table>"
        )
    return (
        _sequences_card(validation.sequences)
        + stereochemistry_cards(validation)
        + f'{_CHARTS}<section class="card wide blobs"><h2>Unexplained density</h2>{body}</section>'
    )


def _sequences_card(chains: Sequence[ChainSequence]) -> str:
    """Nothing if the side chains were not asked."""
    if not any(chain.tested or chain.matches for chain in chains):
        return ""
    is_ranked = any(chain.matches for chain in chains)
    names = ("Chain", "Sequence", "Nats", "Residues tested", *[f"Best of {SEQUENCES}"] * is_ranked)
    rows = []
    for chain in chains:
        cells = [
            escape(chain.chain),
            badge(chain.verdict),
            f"{chain.nats:z.0f}",
            f"{chain.tested} of {chain.residues}",
        ]
        cells += [escape(describe_best(chain))] * is_ranked
        rows.append(f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>")
        rows += [
            remark_row(f"Out of register: {describe_shift(one)}", len(names)) for one in chain.out_of_register
        ]
    note = " ".join(f"{badge(verdict)} {text.capitalize()}." for verdict, text in MEANINGS.items())
    return _table_card("Sequences against the side chains", note, names, "".join(rows))


def _table_card(title: str, note: str, names: Sequence[str], rows: str) -> str:
    """The note and the rows are HTML."""
    head = "".join(f"<th>{name}</th>" for name in names)
    return (
        f'<section class="card links wide"><h2>{title}</h2><p class="note">{note}</p>'
        f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table></div>'
        "</section>"
    )


def validation_data(validation: Validation, resolution: float) -> dict[str, object]:
    labels = validation.residues
    return {
        "resolution": resolution,
        "frequencies": validation.fsc.frequencies.round(5).tolist(),
        "fsc": validation.fsc.correlations.round(3).tolist(),
        "chains": labels.chains,
        "labels": [f"{name} {number}" for name, number in zip(labels.names, labels.numbers, strict=True)],
        "ccs": chart_values(validation.residue_ccs),
        "q_scores": chart_values(validation.residue_q_scores),
        "ramachandran": ramachandran_data(validation),
        "blobs_xyz": [blob.position_xyz.round(1).tolist() for blob in validation.blobs],
    }
