use super::Source;
use crate::index::{Companion, CompanionRule};

#[test]
fn one_pair_gives_the_rule_for_another() {
    for [sample, companion] in [
        ["images/train/#.jpg", "labels/train/#.txt"],
        ["#.png", "#.caption"],
        ["d/#.jpg", "d/#.jpg.json"],
        ["d/#.jpg", "d/#_mask.png"],
        ["d/#.jpg", "d/masks/#.png"],
        ["c#/#.jpg", "latents/c#/#.npz"],
        ["d/img_#.png", "d/mask_#.png"],
        ["d/#.png", "d/gt_#.png"],
        ["case#/image.nii.gz", "case#/label.nii.gz"],
        ["imagesTr/la_#_0000.nii.gz", "labelsTr/la_#.nii.gz"],
        ["leftImg8bit/train/c#/x_#_leftImg8bit.png", "gtFine/train/c#/x_#_gtFine_labelIds.png"],
        ["image_2/#.png", "image_3/#.png"],
    ] {
        let paths = [("12", sample), ("12", companion), ("345", sample), ("345", companion)];
        let paths = paths.map(|(id, path)| path.replace('#', id));
        let mut source = Source::listed(&paths);
        let [a, b, c, d] = source.open_all(&paths)[..] else { unreachable!() };
        let rule = CompanionRule::between(&source.tree, a, b).unwrap_or_else(|| panic!("{companion}"));
        assert_eq!(rule.apply(&source.tree, c), Companion::File(d), "{companion}");
        assert_eq!(CompanionRule::between(&source.tree, c, d), Some(rule), "{companion}");
    }
}

#[test]
fn two_samples_are_not_companions() {
    for pair in [
        ["d/0001.jpg", "d/0002.jpg"],
        ["d/img_1.jpg", "d/img_2.jpg"],
        ["cat/tom.jpg", "dog/rex.jpg"],
        ["d/3fa9.jpg", "d/b0c1.jpg"],
        ["d/a.jpg", "d/a.jpg"],
    ] {
        let mut source = Source::listed(&pair);
        let files = source.open_all(&pair);
        assert_eq!(CompanionRule::between(&source.tree, files[0], files[1]), None, "{pair:?}");
    }
}

#[test]
fn a_companion_is_missing_only_once_its_directory_is_listed() {
    let paths = ["images/1.jpg", "labels/1.txt", "images/2.jpg"];
    let mut source = Source::unlisted(&paths);
    let files = source.open_all(&paths);
    let rule = CompanionRule::between(&source.tree, files[0], files[1]).unwrap();
    let labels = source.ids["labels"];
    assert_eq!(rule.apply(&source.tree, files[2]), Companion::Unlisted(labels));
    source.list(&[labels]);
    assert_eq!(rule.apply(&source.tree, files[2]), Companion::Missing);
}
