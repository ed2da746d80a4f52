"""Writes the classification file of docs/does-it-matter.md from VADER's source archive.

    pip download --no-deps --no-binary vaderSentiment vaderSentiment==3.3.2
    python bench/studies/movie_reviews.py vaderSentiment-3.3.2.tar.gz reviews.csv

The sentences are from Pang and Lee (2004), and the ratings from Hutto and Gilbert (2014).
"""

import csv
import sys
import tarfile

_INNER = "vaderSentiment-3.3.2/additional_resources/hutto_ICWSM_2014.tar.gz"
_RATINGS = "hutto_ICWSM_2014/movieReviewSnippets_GroundTruth.txt"
_CLEAR = 1.0  # ratings run from -4 to 4, and one nearer to 0 than this is left out


def write_reviews(archive: str, out: str) -> None:
    with tarfile.open(archive) as outer, tarfile.open(fileobj=outer.extractfile(_INNER)) as inner:
        ratings = inner.extractfile(_RATINGS)
        assert ratings is not None
        lines = [line.decode().rstrip("\r\n").split("\t") for line in ratings]
    with open(out, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for _, rating, text in lines:
            if abs(float(rating)) >= _CLEAR:
                writer.writerow([text, "positive" if float(rating) > 0 else "negative"])


if __name__ == "__main__":
    write_reviews(*sys.argv[1:])
